export function randomBelow(limit: number): number {
  return Math.floor(Math.random() * limit);
}

/** Shuffles `items` in place, and returns them. */
export function shuffled<Item>(items: Item[]): Item[] {
  for (let last = items.length - 1; last > 0; last--) {
    const chosen = randomBelow(last + 1);
    const item = items[chosen]!;
    items[chosen] = items[last]!;
    items[last] = item;
  }
  return items;
}

/** Lays bins of these `sizes` end to end, and counts how many `positions` fall in each. */
export function countPerBin(sizes: readonly number[], positions: Iterable<number>): number[] {
  const counts = sizes.map(() => 0);
  let bin = 0;
  let endOfBin = sizes[0]!;
  for (const position of Float64Array.from(positions).sort()) {
    while (position >= endOfBin) {
      bin++;
      endOfBin += sizes[bin]!;
    }
    counts[bin]!++;
  }
  return counts;
}
