import type { Request } from '../redis/transport';
import { ALONE, ON_A_PLAIN_KEY, type Task } from './scheduler/task';

// Tasks that take one attempt.

/** For a step that sends at most one thing at once. The turn ends with the step, or with the promise that it gives. */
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

/** For work that has its keys to itself, and whose outcome is the answer to `request`. */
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
