import type { Bytes } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { schedulerOf } from './scheduler/scheduler';
import type { Plan, Task, TurnControl } from './scheduler/task';

/** Calls may overlap if none of them writes, or if they are of one group and so keep their order by themselves. */
export interface Manner {
  readonly writes: boolean;
  /** See `Plan`. It is read only when the call's turn comes, so it may be a getter. */
  readonly group?: unknown;
}

export const READ: Manner = { writes: false };
export const WRITE: Manner = { writes: true };

/** Work that does its own repeating, and so takes one attempt. */
class Work<Result> implements Task {
  readonly writes: boolean;

  constructor(
    private readonly manner: Manner,
    private readonly work: () => Promise<Result>,
    private readonly resolve: (result: Result) => void,
    private readonly reject: (error: unknown) => void,
  ) {
    this.writes = manner.writes;
  }

  plan(): Plan {
    const { group } = this.manner;
    return { follows: group, leads: group };
  }

  start(turn: TurnControl): void {
    const succeed = (result: Result): void => {
      turn.end();
      this.resolve(result);
    };
    const fail = (error: unknown): void => {
      turn.end();
      this.reject(error);
    };
    try {
      this.work().then(succeed, fail);
    } catch (error) {
      fail(error);
    }
  }
}

/**
 * Runs `work` once it can no longer overtake an earlier call on `key`. Later calls on the key wait for it likewise.
 * `method` is what the application called, and names the call's span.
 */
export function inTurn<Result>(
  connection: Connection,
  key: Bytes,
  method: string,
  manner: Manner,
  work: () => Promise<Result>,
): Promise<Result> {
  const outcome = new Promise<Result>((resolve, reject) => {
    schedulerOf(connection).run(new Work(manner, work, resolve, reject), [key]);
  });
  connection.showToTracers(method, key, outcome);
  return outcome;
}
