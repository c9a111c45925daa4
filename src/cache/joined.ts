/**
 * Gives the work that is `running` for a key, or starts it. The work leaves the map when it ends. Deleting it from the
 * map earlier makes later callers start afresh.
 */
export function joined<Key, Result>(
  running: Map<Key, Promise<Result>>,
  key: Key,
  start: () => Promise<Result>,
): Promise<Result> {
  const underWay = running.get(key);
  if (underWay) return underWay;
  const work = start().finally(() => {
    if (running.get(key) === work) running.delete(key);
  });
  running.set(key, work);
  return work;
}
