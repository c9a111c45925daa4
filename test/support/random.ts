import fc from 'fast-check';

/** A seeded source of choices. */
export function seeded(seed: number) {
  let [stock, refills] = [[] as number[], 0];
  const below = (limit: number) => {
    if (stock.length === 0)
      stock = fc.sample(fc.noBias(fc.nat()), { seed: seed * 1000 + refills++, numRuns: 2000 });
    return stock.pop()! % limit;
  };
  return { below, pick: <T>(choices: readonly T[]) => choices[below(choices.length)]! };
}
