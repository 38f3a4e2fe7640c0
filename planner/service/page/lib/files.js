// Files that the user drops or chooses, as texts for the service.

// A request holds 1 MiB. A log has its settings at the start, and its steady speed or its crash at the end.
const KEPT_BYTES_AT_EACH_END = 200_000;
const UTF16_MARKS = { 0xfffe: "utf-16le", 0xfeff: "utf-16be" };
const GZIP_MARK = 0x1f8b;

const markOf = async (blob) => (blob.size < 2 ? 0 : new DataView(await blob.slice(0, 2).arrayBuffer()).getUint16(0));

/** `{ name, text, isCut }`. Of a long file, only whole lines from its two ends. */
export async function readFile(file) {
  const isPacked = (await markOf(file)) === GZIP_MARK;
  const blob = isPacked ? await new Response(file.stream().pipeThrough(new DecompressionStream("gzip"))).blob() : file;
  const decoder = new TextDecoder(UTF16_MARKS[await markOf(blob)] ?? "utf-8");
  const textOf = async (part) => decoder.decode(await part.arrayBuffer());
  const name = isPacked ? file.name.replace(/\.gz$/, "") : file.name;
  if (blob.size <= 2 * KEPT_BYTES_AT_EACH_END) return { name, text: await textOf(blob), isCut: false };
  const [head, tail] = [
    await textOf(blob.slice(0, KEPT_BYTES_AT_EACH_END)),
    await textOf(blob.slice(-KEPT_BYTES_AT_EACH_END)),
  ];
  return { name, text: head.slice(0, head.lastIndexOf("\n")) + tail.slice(tail.indexOf("\n")), isCut: true };
}

/** Hands `take` the files that are dropped on `element`. */
export function onDrop(element, take) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  element.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  element.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    take([...event.dataTransfer.files]);
  });
}
