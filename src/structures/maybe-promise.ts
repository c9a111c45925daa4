// A codec may be synchronous or not. Most are, and a promise for each value would slow every call, so these
// functions make a promise only when they are given one.

export type MaybePromise<T> = T | Promise<T>;

/** Calls `next` with the value: at once if it is ready, or else when it is. */
export function andThen<T, Next>(
  value: MaybePromise<T>,
  next: (value: T) => MaybePromise<Next>,
): MaybePromise<Next> {
  return value instanceof Promise ? value.then(next) : next(value);
}

/** As `items.map(convert)`, but if any result is a promise, it gives one promise for them all. */
export function mapAll<Item, Result>(
  items: readonly Item[],
  convert: (item: Item, index: number) => MaybePromise<Result>,
): MaybePromise<Result[]> {
  const results: MaybePromise<Result>[] = [];
  let isAnyPending = false;
  try {
    for (let index = 0; index < items.length; index++) {
      const result = convert(items[index]!, index);
      isAnyPending ||= typeof result === 'object' && result instanceof Promise;
      results.push(result);
    }
  } catch (error) {
    // Conversions that are already under way must not be left to reject unobserved.
    void Promise.allSettled(results.filter((result) => result instanceof Promise));
    throw error;
  }
  return isAnyPending ? Promise.all(results) : (results as Result[]);
}
