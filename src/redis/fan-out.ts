const DEFAULT_IN_FLIGHT = 64;

/**
 * Calls `visit` for 0 to count - 1, a bounded number at a time. After a failure it starts no more, and
 * rejects only when those under way have settled, so that nothing is still writing once the caller knows.
 */
export async function fanOut<Result>(
  count: number,
  visit: (index: number) => Promise<Result>,
  inFlight = DEFAULT_IN_FLIGHT,
): Promise<Result[]> {
  const results = new Array<Result>(count);
  const failures: unknown[] = [];
  let next = 0;
  const work = async (): Promise<void> => {
    while (next < count && failures.length === 0) {
      const index = next;
      next++;
      try {
        results[index] = await visit(index);
      } catch (error) {
        failures.push(error);
      }
    }
  };
  await Promise.all(Array.from({ length: Math.min(count, inFlight) }, work));
  if (failures.length > 0) throw failures[0];
  return results;
}

/** The same items from a random start, so that callers do not all begin with the same one. */
export function rotated<Item>(items: readonly Item[]): Item[] {
  const start = Math.floor(Math.random() * items.length);
  return [...items.slice(start), ...items.slice(0, start)];
}

export function fanOutOver<Item, Result>(
  items: readonly Item[],
  visit: (item: Item) => Promise<Result>,
  inFlight?: number,
): Promise<Result[]> {
  return fanOut(items.length, (index) => visit(items[index]!), inFlight);
}

/** As `Promise.all`, but it rejects only once every step has ended, so that none goes on behind the caller's back. */
export async function allEnded<Steps extends readonly unknown[] | []>(
  steps: Steps,
): Promise<{ -readonly [At in keyof Steps]: Awaited<Steps[At]> }> {
  await Promise.allSettled(steps);
  return Promise.all(steps);
}
