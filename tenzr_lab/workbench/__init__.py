"""The user's verbs and `Report`. They join the layers below."""
