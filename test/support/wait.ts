import { setTimeout as sleep } from 'node:timers/promises';

/** Polls until `condition` gives something truthy. If it throws, so does this. */
export async function until<T>(what: string, condition: () => T | Promise<T>, limitMs = 20_000) {
  const giveUpAt = performance.now() + limitMs;
  for (; ; await sleep(10)) {
    const value = await condition();
    if (value) return value;
    if (performance.now() > giveUpAt) throw new Error(`Timed out waiting until ${what}`);
  }
}

/** Only for where time itself is the subject, as when a lease runs out. Unlike a timer, it never ends early. */
export async function timePasses(ms: number) {
  const endsAt = performance.now() + ms;
  while (performance.now() <= endsAt) await sleep(endsAt - performance.now());
}

/** Repeats `attempt` while it fails with an error that `expected` matches. */
export async function untilAccepted(what: string, expected: RegExp, attempt: () => Promise<unknown>) {
  await until(what, () =>
    attempt().then(
      () => true,
      (error: any) => {
        if (error.code === 'ERR_ASSERTION' || !expected.test(`${error.code} ${error.message}`)) throw error;
        return false;
      },
    ),
  );
}

/** Makes `call` every `everyMs` for as long as `work` lasts. */
export async function alongside<T>(work: Promise<T>, everyMs: number, call: () => Promise<unknown>) {
  let isOver = false;
  const outcome = work.finally(() => (isOver = true));
  outcome.catch(() => undefined);
  while (!isOver) await call().then(() => sleep(everyMs));
  return outcome;
}
