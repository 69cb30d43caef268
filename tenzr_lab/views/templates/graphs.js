// Turns a graph's image into live SVG, whose nodes then take part in linking, and adds panning and zooming.
(() => {
  const enhance = (frame) => {
    const image = frame.querySelector("img");
    if (!image) return;
    const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (c) => c.charCodeAt(0));
    const parsed = new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml");
    const svg = document.importNode(parsed.documentElement, true);
    const natural = (parseFloat(svg.getAttribute("width")) * 4) / 3;
    const bar = Object.assign(document.createElement("div"), { className: "tz-tools" });
    svg.setAttribute("role", "img");
    svg.setAttribute("aria-label", image.alt);
    svg.removeAttribute("height");
    svg.style.cssText = `width:${natural}px;max-width:100%`;
    const zoom = (factor) => {
      const old = svg.getBoundingClientRect().width;
      const width = Math.min(Math.max(old * factor, 60), natural * 6);
      const x = frame.scrollLeft + frame.clientWidth / 2;
      const y = frame.scrollTop + frame.clientHeight / 2;
      svg.style.cssText = `width:${width}px;max-width:none`;
      frame.scrollBy(x * (width / old - 1), y * (width / old - 1));
    };
    const fit = () => {
      const box = svg.getBoundingClientRect();
      zoom(Math.min((frame.clientWidth - 4) / box.width, 500 / box.height));
    };
    for (const [text, action] of [["Zoom in", () => zoom(1.25)], ["Zoom out", () => zoom(0.8)], ["Fit", fit]]) {
      bar.append(Object.assign(document.createElement("button"), { textContent: text, onclick: action }));
    }
    bar.append(Object.assign(document.createElement("a"), { textContent: "Save SVG", href: image.src, download: "graph.svg" }));
    frame.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      zoom(event.deltaY < 0 ? 1.1 : 0.9);
    }, { passive: false });
    frame.addEventListener("pointermove", (event) => {
      if (event.buttons === 1 && event.pointerType === "mouse") frame.scrollBy(-event.movementX, -event.movementY);
    });
    image.replaceWith(svg);
    frame.before(bar);
  };
  // Only what is open, so that a page of many reports stays light.
  const scan = () => {
    for (const frame of document.querySelectorAll(".tz-report details[open] > .tz-graph")) enhance(frame);
  };
  if (!window.tenzrWatchesGraphs) {
    window.tenzrWatchesGraphs = true;
    document.addEventListener("toggle", scan, true);
  }
  scan();
})();
