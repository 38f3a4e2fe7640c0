// Files that the user drops or chooses, as texts for the service.

const REQUEST_BYTES = 1_000_000; // of the service's 1 MiB
// A log has its settings at the start, and its steady speed or its crash at the end.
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
  return { name, text: joinedAtLines(head, tail), isCut: true };
}

const joinedAtLines = (head, tail) => head.slice(0, head.lastIndexOf("\n")) + tail.slice(tail.indexOf("\n"));

/** The same files, with the middles of the longest left out until one request holds them all. */
export function withinOneRequest(files) {
  const kept = files.map((file) => ({ ...file }));
  while (new Blob([JSON.stringify(kept)]).size > REQUEST_BYTES) {
    const longest = kept.reduce((one, other) => (other.text.length > one.text.length ? other : one));
    const end = Math.min(Math.floor(longest.text.length / 3), KEPT_BYTES_AT_EACH_END);
    if (!end) break; // the server refuses so many names
    Object.assign(longest, { text: joinedAtLines(longest.text.slice(0, end), longest.text.slice(-end)), isCut: true });
  }
  return kept;
}

/** Hands `take` the files that are dropped anywhere on the page, until `signal` is aborted. */
export function onDrop(signal, take) {
  const handle = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") take([...event.dataTransfer.files]);
  };
  for (const type of ["dragover", "drop"]) document.addEventListener(type, handle, { signal });
}
