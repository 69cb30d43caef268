/** Where `%%tenzr` goes in a cell's source. */

export interface Edit {
  start: number;
  end: number;
  text: string;
}

/** The cell magics that run their body once, as Python, so that `%%tenzr` can be stacked with them. */
const STACKABLE = new Set(["capture", "prun", "time"]);

/** The edit that adds or removes the magic's line, or null if another magic owns the cell. */
export function toggleEdit(source: string): Edit | null {
  let start = 0;
  for (const { 0: line, index } of source.matchAll(/[^\n]*\n|[^\n]+/g)) {
    const magic = /^\s*%%(\S+)/.exec(line)?.[1];
    if (magic === "tenzr") {
      return { start: index, end: index + line.length, text: "" };
    }
    if (magic !== undefined && !STACKABLE.has(magic)) {
      return null;
    }
    // Above %%time or %%prun it would record nothing, and below %%capture its report would be swallowed.
    if (magic === "time" || magic === "prun") {
      start = index + line.length;
    }
    // IPython refuses a magic below a comment, but a second one on top would not mend that.
    if (magic === undefined && !/^\s*(#|$)/.test(line)) {
      break;
    }
  }
  const isOnNewLine = start === 0 || source[start - 1] === "\n";
  return { start, end: start, text: isOnNewLine ? "%%tenzr\n" : "\n%%tenzr\n" };
}
