import { EVALS } from '../../commands/command-lists';
import { hasCode } from '../../errors';
import { isLike } from '../../layout/likeness';
import { destination } from '../../layout/manifest';
import type { Layout, StoredKey } from '../../layout/stored-key';
import { describeCall, type Note, type NotedCall, refusedCallsOf } from '../../protocol/notes';
import { toBytes } from '../../redis/bytes';
import { commandLine, quoted } from '../../redis/quoting';
import { adviceOnRename } from '../rehearsal/advice';
import { moveRefused } from './preflight';

// What the notes that clients have left mean for a split.

const NOTES_NAMED = 3;

/** Such as: keys like "cart:*" got DUMP, by api at 2027-01-05T09:30:00Z. */
export function describeNotes(notes: readonly Note[]): string {
  const named = notes
    .slice(0, NOTES_NAMED)
    .map((note) => `keys like ${quoted(toBytes(note.like))} got ${describeCall(note)}`);
  if (notes.length > named.length) named.push(`and ${notes.length - named.length} more`);
  return named.join('; ');
}

function adviceOn({ command, renamedTo }: Note): string {
  if (renamedTo !== undefined) return adviceOnRename(renamedTo);
  return EVALS.has(command)
    ? 'A script has to name such a key among its KEYS, and some calls stay refused: see "Scripts" in docs/with-sharding.md.'
    : 'No sharded key takes that: see "What stays refused" in docs/with-sharding.md.';
}

/**
 * Says how to remove a note. `forget` finds notes by the likeness of the name that it is given. A note that applies
 * only through a migration's pattern is not like the key's name, so the command names the note's own likeness.
 */
function howToForget({ name }: StoredKey, note: Note): string {
  const like = toBytes(note.like);
  return `Once no code makes that call, run \`${commandLine('forget', isLike(name, like) ? name : like)}\`.`;
}

/** Whether a move was refused for the sake of a noted call. */
export function isRefusedByNotes(error: unknown): error is Error {
  return hasCode(error, 'MOVE_REFUSED') && 'notes' in (error as Error);
}

/**
 * Throws if a noted call works on the key now, and would fail after the move. `together` says how the new shards will
 * be placed.
 */
export function refuseIfNoted(
  key: StoredKey,
  notes: readonly Note[],
  { isPlainNow, together }: { isPlainNow: boolean; together: boolean },
): void {
  const needPlain = isPlainNow ? notes.filter(({ needs }) => needs === 'plain') : [];
  if (needPlain.length > 0) {
    const why = `${describeNotes(needPlain)}. ${adviceOn(needPlain[0]!)} ${howToForget(key, needPlain[0]!)}`;
    throw Object.assign(moveRefused(key, why), { notes: needPlain });
  }
  const needTogether = together ? [] : notes.filter(({ needs }) => needs === 'together');
  if (needTogether.length > 0) {
    const why = `${describeNotes(needTogether)}. Spread shards would refuse that, so leave out --spread, or \`together: false\`. ${howToForget(key, needTogether[0]!)}`;
    throw Object.assign(moveRefused(key, why), { notes: needTogether });
  }
}

/** A call that a key's shards have refused. */
export interface RefusedCall extends NotedCall {
  remedy: string;
}

/** The calls that the key's present shards have refused, newest first. */
export async function refusedCallsWithRemedies(layout: Layout): Promise<RefusedCall[]> {
  const { key, manifest } = layout;
  return (await refusedCallsOf(layout)).map((call) => {
    const flags =
      call.needs === 'together' ? `--shards ${destination(manifest)!.shards} --together` : '--shards 1';
    const remedy = `Run ${key.command('split', flags)}; or change the call, and then run ${key.command('forget')}.`;
    return { ...call, remedy };
  });
}

/** Such as: DUMP, by api at 2027-01-05T09:30:00Z. Then the remedy. */
export function describeRefusedCall(refused: RefusedCall): string {
  return `${describeCall(refused)}. ${refused.remedy}`;
}
