/** The status bar's item. */

import { Widget } from "@lumino/widgets";

import type { Counts } from "./link";

export class StatusItem extends Widget {
  private readonly button = document.createElement("button");

  constructor(onClick: () => void) {
    super();
    this.addClass("tz-lab-status");
    this.addClass("jp-mod-highlighted");
    this.button.className = "jp-StatusBar-TextItem";
    this.button.addEventListener("click", onClick);
    this.node.append(this.button);
  }

  display(counts: Counts | null): void {
    this.button.textContent = counts && `tenzr: ${counts.text}`;
    this.button.title = counts ? [...counts.details, "Click for the cache inspector."].join("\n") : "";
  }
}
