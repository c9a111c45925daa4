import type { Bytes } from './bytes';
import { perDatabase } from './client-state';
import type { Connection } from './connection';

type Sharing<Result> = (connection: Connection, key: Bytes, work: () => Promise<Result>) => Promise<Result>;

/**
 * Makes a function that runs `work` for a key, unless the same client has a run under way for that key. The caller then
 * gets that run's result. It is for work that any of the callers could have done.
 */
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

/**
 * As `joiningRuns`, but callers share only a run that has not started yet. That run starts once the one before it has
 * ended. It is for reads, whose result must not be older than the call.
 */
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
