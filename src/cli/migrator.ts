import { Migrator } from '../migrations/migrator';
import { formatCount } from '../quantities';
import type { Context } from './context';
import { show } from './output';

export interface MigratorFlags {
  dir: string;
  ledger: string;
  rehearse?: number;
  rate?: number;
  acceptEdits?: boolean;
  skipIrreversible?: boolean;
  allowDirectCalls?: boolean;
}

/**
 * A Migrator that follows the flags and shows its progress. `totals` gives, by migration name, how many keys will
 * change, so that the progress can say "3 of 10". The caller may fill it in later, once it has a plan.
 */
export async function migratorFor(
  context: Context<MigratorFlags>,
  totals: ReadonlyMap<string, number> = new Map(),
): Promise<Migrator> {
  const { dir, ledger, rate, acceptEdits, skipIrreversible, allowDirectCalls, rehearse } = context.flags;
  const client = await context.connectAsApplication();
  const { signal, onNotice } = context.observers;
  const onKeys = (changed: number, name: string): void => {
    const total = totals.get(name);
    const ofTotal = total === undefined ? '' : ` of ${formatCount(total)}`;
    context.display.onStatus(`${name}: ${formatCount(changed)}${ofTotal} keys`);
  };
  return new Migrator(client, {
    dir,
    ledger,
    rate,
    acceptEdits,
    skipIrreversible,
    allowDirectCalls,
    rehearseMs: rehearse,
    signal,
    onNotice,
    onKeys,
    onProgress: (progress, key) => context.display.onProgress(progress, show(key)),
  });
}
