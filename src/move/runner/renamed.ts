import { type Draining, isDraining } from '../../layout/manifest';
import { type Layout, StoredKey } from '../../layout/stored-key';
import { takeNewName } from '../../protocol/new-names';
import { unlessBlocked } from '../../redis/failures';
import { type Decision, Runner, type RunnerOptions } from './runner';

// A key that is renamed during a move in place takes the move to its new name. The runner follows it there.

/** How a move has ended under a new name. */
export interface Ending {
  readonly layout: Layout;
  readonly wasAborted: boolean;
}

interface Terms {
  readonly options: RunnerOptions;
  /** Leave a move alone unless it is going back. */
  readonly onlyAborts?: boolean;
}

/** Takes a key's move in place to its end. Resolves to undefined if it had none, or is gone by then. */
function finishDrain(
  key: StoredKey,
  old: StoredKey,
  { options, onlyAborts }: Terms,
): Promise<Ending | undefined> {
  const runner = new Runner(key, options);
  let lastPhase: Draining['phase'] | undefined;
  const decide = (layout: Layout): Decision<Ending | undefined> => {
    const { manifest, keyType } = layout;
    if (isDraining(manifest) && (!onlyAborts || manifest.phase === 'reverting')) {
      lastPhase = manifest.phase;
      runner.noticeOnce(
        `${old.label} was renamed to ${key.label}. If this run stops, resume it under that name.`,
      );
      return 'advance';
    }
    if (lastPhase === undefined || keyType === 'none') return { result: undefined };
    return { result: { layout, wasAborted: lastPhase === 'reverting' } };
  };
  return runner.drive((layout) => Promise.resolve(decide(layout)));
}

/** Finishes the moves that renames have taken from `key` to other names, and from those on. Resolves to the first to end. */
export async function finishUnderNewNames(key: StoredKey, terms: Terms): Promise<Ending | undefined> {
  let first: Ending | undefined;
  for (;;) {
    const name = await unlessBlocked(takeNewName(key));
    if (name === null || name === undefined) return first;
    const renamed = new StoredKey(key.connection, name);
    const own = await finishDrain(renamed, key, terms);
    const later = await finishUnderNewNames(renamed, terms);
    first ??= own ?? later;
  }
}
