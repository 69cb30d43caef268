/** The counts in the status bar, and the command that opens the inspector. */

import { ILabShell, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { Signal } from "@lumino/signaling";

import { StatusItem } from "./item";
import { Links } from "./links";
import { Sidebar } from "./sidebar";

const ID = "tenzr-lab-jupyterlab:status";
const COMMAND = "tenzr-lab:show-inspector";

export const statusPlugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: "Shows the hits and misses of tenzr-lab's cache, and its inspector.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILabShell, IStatusBar, ICommandPalette],
  activate(
    app,
    notebooks: INotebookTracker,
    shell: ILabShell | null,
    statusBar: IStatusBar | null,
    palette: ICommandPalette | null,
  ) {
    const links = new Links(notebooks);
    const sidebar = new Sidebar(notebooks, links);

    app.commands.addCommand(COMMAND, {
      label: "Show Cache Inspector",
      execute: () => {
        // Not at start-up, so that whoever does not use tenzr-lab sees no tab.
        if (!sidebar.parent) {
          app.shell.add(sidebar, "right", { rank: 900 });
        }
        app.shell.activateById(sidebar.id);
      },
    });
    palette?.addItem({ command: COMMAND, category: "tenzr-lab" });

    const item = new StatusItem(() =>
      sidebar.isVisible ? shell?.collapseRight() : void app.commands.execute(COMMAND),
    );
    const activeStateChanged = new Signal<StatusItem, void>(item);
    const counts = () =>
      notebooks.currentWidget === app.shell.currentWidget ? (links.of(notebooks.currentWidget)?.counts ?? null) : null;
    const refresh = () => {
      item.display(counts());
      activeStateChanged.emit();
    };
    statusBar?.registerStatusItem(ID, {
      item,
      align: "left",
      rank: 10,
      isActive: () => counts() !== null,
      activeStateChanged,
    });
    links.changed.connect(refresh);
    notebooks.currentChanged.connect(refresh);
    shell?.currentChanged.connect(refresh);
  },
};
