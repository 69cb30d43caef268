/** The side bar's panel, which holds the kernel's `tz.CacheInspector`. */

import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { OutputAreaModel, SimplifiedOutputArea } from "@jupyterlab/outputarea";
import { KernelMessage } from "@jupyterlab/services";
import { LabIcon } from "@jupyterlab/ui-components";
import { Panel, Widget } from "@lumino/widgets";

import type { Link } from "./link";
import type { Links } from "./links";

const ICON = new LabIcon({
  name: "tenzr-lab:cache",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M12 2l8 4.4-8 4.4-8-4.4zM3 8l8 4.4V22l-8-4.4zM21 8v9.6L13 22v-9.6z"/>
  </svg>`,
});

export class Sidebar extends Panel {
  private readonly heading = new Widget({ node: document.createElement("h2") });
  private readonly hint = new Widget({ node: document.createElement("p") });
  private readonly areas = new Map<Link, { area: SimplifiedOutputArea; panel: NotebookPanel }>();

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly links: Links,
  ) {
    super();
    this.id = "tenzr-lab-inspector";
    this.title.icon = ICON;
    this.title.caption = "tenzr-lab Cache Inspector";
    this.addClass("tz-lab-sidebar");
    this.addWidget(this.heading);
    this.addWidget(this.hint);
    notebooks.currentChanged.connect(() => this.update());
    // At once, or the moment without counts in a `%reload_ext` would be missed, and its closed widget kept.
    links.changed.connect(() => this.refresh());
  }

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onAfterHide(): void {
    this.update();
  }

  protected override onUpdateRequest(): void {
    this.refresh();
  }

  private refresh(): void {
    this.release();
    const panel = this.notebooks.currentWidget;
    const link = this.links.of(panel);
    if (this.isVisible && panel && link?.counts && !link.kernel.isDisposed && !this.areas.has(link)) {
      this.request(link, panel);
    }
    this.areas.forEach(({ area }, owner) => area.setHidden(owner !== link));
    this.heading.node.textContent = panel ? `Cache of ${panel.title.label}` : "Cache";
    this.hint.node.textContent = !panel
      ? "Open a notebook to see its cache."
      : link?.counts
        ? "Waiting for the kernel…"
        : "Run %load_ext tenzr_lab in this notebook to see its cache.";
    this.hint.setHidden(Boolean(link && this.areas.get(link)?.area.model.length));
  }

  private request(link: Link, panel: NotebookPanel): void {
    // The notebook's own renderers know its widget manager.
    const { rendermime } = panel.content;
    const area = new SimplifiedOutputArea({ model: new OutputAreaModel({ trusted: true }), rendermime });
    link.send("show").onIOPub = (message) => {
      if (!area.isDisposed && (KernelMessage.isDisplayDataMsg(message) || KernelMessage.isErrorMsg(message))) {
        area.model.add({ ...message.content, output_type: message.header.msg_type });
        this.update();
      }
    };
    this.areas.set(link, { area, panel });
    this.addWidget(area);
  }

  /** An inspector out of sight still costs its kernel time. A busy kernel keeps it, as it could not make another. */
  private release(): void {
    for (const [link, { area, panel }] of this.areas) {
      const isLive = link.counts !== null && !link.kernel.isDisposed;
      if (!isLive || panel.isDisposed || (this.isHidden && link.kernel.status === "idle")) {
        this.areas.delete(link);
        area.dispose();
        if (isLive) {
          link.send("hide");
        }
      }
    }
  }
}
