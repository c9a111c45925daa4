import { setTimeout as sleep } from 'node:timers/promises';

/** Polls until `condition` gives something truthy. A condition that throws counts as not met yet. */
export async function until<T>(what: string, condition: () => T | Promise<T>, limitMs = 20_000) {
  const giveUpAt = performance.now() + limitMs;
  for (let cause: unknown; ; await sleep(10)) {
    try {
      const value = await condition();
      if (value) return value;
    } catch (error) {
      cause = error;
    }
    if (performance.now() > giveUpAt) throw new Error(`Timed out waiting until ${what}`, { cause });
  }
}
