/**
 * Waits for `work`, but for no longer than `ms`. The work is not cancelled when the time is up. It must never reject.
 */
export function atMost(ms: number, work: Promise<unknown>): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, ms);
    void work.then(() => {
      clearTimeout(timer);
      resolve();
    });
  });
}

const DEADLINE_STEPS = 3;

/**
 * Settles as `request` does, or rejects with `lateError()` once `ms` have passed. The request itself goes on.
 *
 * A stall of this process must not pass for a slow server. So the time is counted in steps, of which a stall uses up
 * only one, and a reply that is already waiting in a socket is read before the request is given up on.
 */
export function withDeadline<Result>(
  request: Promise<Result>,
  ms: number,
  lateError: () => Error,
): Promise<Result> {
  return new Promise((resolve, reject) => {
    let stepsLeft = DEADLINE_STEPS;
    const timer = setTimeout(() => {
      stepsLeft--;
      if (stepsLeft > 0) timer.refresh();
      else setImmediate(() => reject(lateError()));
    }, ms / DEADLINE_STEPS);
    request.finally(() => clearTimeout(timer)).then(resolve, reject);
  });
}
