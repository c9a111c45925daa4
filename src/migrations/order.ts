import { invalidArgument, wholeNumber } from '../arguments';
import { KeyshardError } from '../errors';
import { type MigrationFile, nameOf } from './files';
import type { LedgerEntry } from './ledger';
import type { Migration } from './migration';

// Which migrations a command takes, given the files and the ledger.

export interface Range {
  /** `up`: stop after this migration. `down`: revert back to and including it; 0 reverts all. */
  to?: string | 0;
  /** How many migrations to take. By default `up` takes all, and `down` one. */
  step?: number;
}

export interface MigrationStatus {
  name: string;
  kind: string;
  state: 'pending' | 'applying' | 'applied' | 'reverting';
  /** Old copies may be left for `cleanup` to free. */
  awaitsCleanup: boolean;
  /** The file is not the one that ran. */
  edited: boolean;
  /** The ledger has it, and the folder does not. */
  fileMissing: boolean;
  /** Epoch milliseconds of the last change of state. */
  at: number | null;
}

/** A migration that the folder has, or the ledger, or both. */
export interface Known {
  readonly name: string;
  readonly file?: MigrationFile;
  readonly entry?: LedgerEntry;
  /** The applied migrations that come before it. */
  readonly earlier: readonly Migration[];
}

export type Runnable = Known & { readonly file: MigrationFile };

/** Pairs the files with the ledger's entries, in the order of their names. */
export function combine(files: MigrationFile[], entries: Map<string, LedgerEntry>): Known[] {
  const known: Known[] = files.map((file, index) => ({
    name: file.name,
    file,
    entry: entries.get(file.name),
    earlier: files
      .slice(0, index)
      .filter(({ name }) => entries.get(name)?.state === 'applied')
      .map(({ migration }) => migration),
  }));
  // An entry whose file is missing goes where that file would be.
  for (const name of [...entries.keys()].sort()) {
    if (files.some((file) => file.name === name)) continue;
    const before = known.findIndex((other) => other.name > name);
    known.splice(before < 0 ? known.length : before, 0, { name, entry: entries.get(name), earlier: [] });
  }
  return known;
}

function isCleanupDue(entry: LedgerEntry | undefined): boolean {
  return (entry?.state === 'applied' || entry?.state === 'reverted') && entry.cleanup !== 'done';
}

export function statusOf({ name, file, entry }: Known): MigrationStatus {
  const state = !entry || entry.state === 'reverted' ? 'pending' : entry.state;
  return {
    name,
    kind: file?.migration.kind ?? entry!.kind,
    state,
    awaitsCleanup: isCleanupDue(entry) && !entry!.keptNothing,
    // Only an applied migration counts as edited. One that failed halfway may be corrected and run again.
    edited: file !== undefined && state === 'applied' && entry!.checksum !== file.checksum,
    fileMissing: !file,
    at: entry?.at ?? null,
  };
}

export function refuseEdited(known: Known[]): void {
  const edited = known.filter((one) => statusOf(one).edited).map(({ name }) => name);
  if (edited.length === 0) return;
  throw new KeyshardError(
    'MIGRATION_EDITED',
    `${edited.join(', ')} changed after it ran. Put the file back and add a new migration, or pass --accept-edits if its meaning is the same.`,
  );
}

/** The first of `candidates`, as far as the range goes. Both lists are in the order in which the command takes them. */
function within(all: Known[], candidates: Known[], { to, step }: Range, defaultStep: number): Known[] {
  if (to !== undefined && step !== undefined) throw invalidArgument('Give either --to or --step.');
  if (to === undefined) {
    return candidates.slice(0, step === undefined ? defaultStep : wholeNumber('step', step, 1));
  }
  const last = to === 0 ? all.length : all.findIndex(({ name }) => name === nameOf(to).normalize());
  if (last < 0) {
    throw invalidArgument(
      `There is no migration named ${JSON.stringify(to)}. See \`keyshard migrate status\`.`,
    );
  }
  return candidates.filter((candidate) => all.indexOf(candidate) <= last);
}

function withFile(known: Known): Runnable {
  if (known.file) return known as Runnable;
  throw new KeyshardError(
    'BAD_MIGRATION',
    `The ledger has ${known.name}, and the folder does not. Put the file back. Nothing was run.`,
  );
}

export function toApply(known: Known[], range: Range): Runnable[] {
  if (range.to === 0) throw invalidArgument('--to 0 is only for down.');
  const unapplied = known.filter(({ file, entry }) => file && entry?.state !== 'applied');
  return within(known, unapplied, range, Infinity).map(withFile);
}

export function toRevert(
  known: Known[],
  range: Range,
  { skipIrreversible }: { skipIrreversible?: boolean },
): Runnable[] {
  const newestFirst = known.toReversed();
  const begun = newestFirst.filter(hasBegun);
  const candidates = skipIrreversible ? begun.filter(({ entry }) => !entry!.isFinal) : begun;
  const chosen = within(newestFirst, candidates, range, 1).map(withFile);
  const final = chosen.find(({ entry }) => entry!.isFinal);
  if (final) {
    throw new KeyshardError(
      'IRREVERSIBLE',
      `${final.name} cannot be reverted: ${final.file.migration.keepsNoCopy ? 'it kept no' : 'cleanup has freed its'} old data. Nothing was run. To leave it applied and revert the others, pass --skip-irreversible.`,
    );
  }
  return chosen;
}

export function toCleanUp(known: Known[], range: Range): Runnable[] {
  return within(known, known.filter(mayHaveCleanup), range, Infinity).map(withFile);
}

/**
 * The migrations that `maintain` looks after. A missing file is an error, because that migration might overrule an
 * earlier one on some key.
 */
export function begunMigrations(known: Known[]): Runnable[] {
  return known.filter(hasBegun).map(withFile);
}

function hasBegun(one: Known): boolean {
  return statusOf(one).state !== 'pending';
}

function mayHaveCleanup(one: Known): boolean {
  if (!one.file) return false;
  if (isCleanupDue(one.entry)) return true;
  return one.entry?.state === 'applied' && one.file.migration.cleanupRepeats === true;
}
