/** Keeps a script call, at up to 5 arguments an element, under the 3,999 that ElastiCache Serverless takes. */
export const BATCH_ELEMENTS = 500;
export const BATCH_BYTES = 256 * 1024;

/** Cuts `items` into runs within both limits. An item over the byte limit travels alone. */
export function* inBatches<Item>(
  items: readonly Item[],
  bytesOf: (item: Item) => number,
  maxItems: () => number = () => BATCH_ELEMENTS,
): Generator<Item[]> {
  for (let start = 0; start < items.length;) {
    const limit = Math.min(items.length, start + maxItems());
    let end = start + 1;
    let bytes = bytesOf(items[start]!);
    for (; end < limit; end++) {
      bytes += bytesOf(items[end]!);
      if (bytes > BATCH_BYTES) break;
    }
    yield items.slice(start, end);
    start = end;
  }
}

/** Cuts `items` into runs of at most `count`, whatever their size in bytes. */
export function inBatchesByCount<Item>(items: readonly Item[], count = BATCH_ELEMENTS): Item[][] {
  const noBytes = (): number => 0;
  return [...inBatches(items, noBytes, () => count)];
}
