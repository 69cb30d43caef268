/** A link to the kernel of every open notebook, so that a busy one has its counts at hand on a switch. */

import type { ISessionContext } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Signal } from "@lumino/signaling";

import { Link } from "./link";

export class Links {
  /** Emitted when a notebook's kernel, its counts or its being busy changes. */
  readonly changed = new Signal<this, void>(this);
  private readonly links = new Map<ISessionContext, Link | null>();

  constructor(notebooks: INotebookTracker) {
    notebooks.forEach((panel) => this.follow(panel.sessionContext));
    notebooks.widgetAdded.connect((_, panel) => this.follow(panel.sessionContext));
  }

  of(panel: NotebookPanel | null): Link | null {
    return (panel && this.links.get(panel.sessionContext)) ?? null;
  }

  private follow(context: ISessionContext): void {
    if (this.links.has(context)) {
      return; // A second view of one notebook.
    }
    const announce = () => this.changed.emit();
    const connect = () => {
      const kernel = context.session?.kernel;
      if (!kernel || kernel !== this.links.get(context)?.kernel) {
        const link = kernel ? new Link(kernel) : null;
        link?.changed.connect(announce);
        this.links.set(context, link);
        announce();
      }
    };
    context.kernelChanged.connect(connect);
    context.statusChanged.connect(announce);
    context.disposed.connect(() => {
      this.links.delete(context);
      announce();
    });
    connect();
  }
}
