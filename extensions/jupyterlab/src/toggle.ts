/** The command that toggles `%%tenzr` on the active cell. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import type { Cell } from "@jupyterlab/cells";
import { INotebookTracker } from "@jupyterlab/notebook";

import { type Edit, toggleEdit } from "./magic";

const COMMAND = "tenzr-lab:toggle-magic";

export const togglePlugin: JupyterFrontEndPlugin<void> = {
  id: "tenzr-lab-jupyterlab:toggle",
  description: "Toggles %%tenzr on the active cell.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, notebooks: INotebookTracker, palette: ICommandPalette | null) {
    const isPython = () => /^(python|$)/i.test(notebooks.currentWidget?.model?.defaultKernelLanguage ?? "");

    const plan = () => {
      const panel = notebooks.currentWidget;
      const cell = panel?.content.activeCell;
      if (panel !== app.shell.currentWidget || cell?.model.type !== "code" || cell.readOnly || !isPython()) {
        return null;
      }
      const edit = toggleEdit(cell.model.sharedModel.getSource());
      return edit && { cell, edit };
    };

    app.commands.addCommand(COMMAND, {
      label: "Toggle %%tenzr on Cell",
      isVisible: isPython,
      isEnabled: () => plan() !== null,
      isToggled: () => plan()?.edit.text === "",
      execute: () => {
        const planned = plan();
        if (planned) {
          apply(planned.cell, planned.edit);
        }
      },
    });
    palette?.addItem({ command: COMMAND, category: "tenzr-lab" });
  },
};

function apply(cell: Cell, { start, end, text }: Edit): void {
  const model = cell.model.sharedModel;
  // Changes within half a second merge into one undo step, which would take the user's typing with it.
  const { undoManager } = model as { undoManager?: { stopCapturing(): void } | null };
  undoManager?.stopCapturing();
  model.updateSource(start, end, text);
  undoManager?.stopCapturing();

  // A cursor right at the insertion stays before it, and the next key would spoil the magic.
  const { editor } = cell;
  const after = editor?.getPositionAt(start + text.length);
  if (text && after && editor?.getOffsetAt(editor.getCursorPosition()) === start) {
    editor.setCursorPosition(after);
  }
}
