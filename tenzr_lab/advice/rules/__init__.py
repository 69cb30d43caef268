"""The rules. Each is a function under `@proposal.rule`, and `prospects.all_rules` finds it in any module here."""
