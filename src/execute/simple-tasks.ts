import type { Request } from '../redis/transport';
import { ALONE, ON_A_PLAIN_KEY, type Task } from './scheduler/task';

// Tasks that take one attempt.

/**
 * A task that runs `step`, which sends at most one command, and does so at once. The turn ends when the step returns,
 * or when the promise that it gives has settled.
 */
export function sending(step: () => Promise<unknown> | undefined | void): Task {
  return {
    writes: true,
    plan: () => ON_A_PLAIN_KEY,
    start(turn) {
      const end = (): void => turn.end();
      const outcome = step();
      if (outcome) outcome.then(end, end);
      else end();
    },
  };
}

/** A task that runs `work` with no other call on its keys, and answers `request` with the outcome. */
export function answering<Raw>(request: Request<Raw>, work: () => Promise<Raw>): Task {
  return {
    writes: true,
    plan: () => ALONE,
    start(turn) {
      const answer = (reply: Raw | Error): void => {
        request.answer(reply);
        turn.end();
      };
      work().then(answer, answer);
    },
  };
}
