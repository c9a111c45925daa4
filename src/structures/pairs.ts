/** The first and the second items of a flat list of pairs. */
export function columnsOf<Item>(flat: readonly Item[]): [Item[], Item[]] {
  const firsts: Item[] = [];
  const seconds: Item[] = [];
  for (let at = 0; at < flat.length; at += 2) {
    firsts.push(flat[at]!);
    seconds.push(flat[at + 1]!);
  }
  return [firsts, seconds];
}

/** The reverse of `columnsOf`. */
export function interleaved<First, Second>(
  firsts: readonly First[],
  seconds: readonly Second[],
): (First | Second)[] {
  const flat: (First | Second)[] = [];
  firsts.forEach((first, at) => flat.push(first, seconds[at]!));
  return flat;
}
