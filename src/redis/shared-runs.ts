import type { Bytes } from './bytes';
import { perDatabase } from './client-state';
import type { Connection } from './connection';

type Sharing<Result> = (connection: Connection, key: Bytes, work: () => Promise<Result>) => Promise<Result>;

/** One client's callers join the run that is under way on a key. For work that any of them could have done. */
export function joiningRuns<Result>(): Sharing<Result> {
  const runsOf = perDatabase(() => new Map<Bytes, Promise<Result>>());
  return (connection, key, work) => {
    const runs = runsOf(connection);
    if (!runs.has(key)) {
      runs.set(
        key,
        work().finally(() => runs.delete(key)),
      );
    }
    return runs.get(key)!;
  };
}

/** One client's callers share a run that starts after each of them called. For reads, which must be fresh. */
export function sharingNextRun<Result>(): Sharing<Result> {
  const runsOf = perDatabase(() => new Map<Bytes, { hasStarted: boolean; result: Promise<Result> }>());
  return (connection, key, work) => {
    const runs = runsOf(connection);
    const last = runs.get(key);
    if (last && !last.hasStarted) return last.result;
    const start = (): Promise<Result> => {
      run.hasStarted = true;
      return work().finally(() => {
        if (runs.get(key) === run) runs.delete(key);
      });
    };
    const run = { hasStarted: false, result: Promise.resolve(last?.result).then(start, start) };
    runs.set(key, run);
    return run.result;
  };
}
