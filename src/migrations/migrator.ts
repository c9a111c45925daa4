import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions, wholeNumber } from '../arguments';
import { hasCode, KeyshardError } from '../errors';
import type { Rehearsal } from '../move/rehearsal/rehearse';
import { type Checkpoint, stopOn } from '../pacing/pacer';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { explain, explained } from '../redis/failures';
import { quoted } from '../redis/quoting';
import { type Details, type Effects, noEffects } from './effects';
import { DEFAULT_FOLDER, loadMigrations, type MigrationFile } from './files';
import { type LedgerEntry, Ledger } from './ledger';
import { maintainAll } from './maintain-all';
import { addAction, DEFAULT_RETENTION_MS, emptyReport, type MaintenanceReport } from './maintenance';
import { checkMigratorOptions, type MaintainOptions, type MigratorOptions } from './options';
import {
  begunMigrations,
  combine,
  type Known,
  type MigrationStatus,
  type Range,
  refuseEdited,
  type Runnable,
  statusOf,
  toApply,
  toCleanUp,
  toRevert,
} from './order';
import { Rehearsals } from './rehearsals';
import { type Run, RunContext } from './run-context';
import { type InDatabase, namedKeyOf } from './selection';

export interface MigrationOutcome extends Effects, Details {
  name: string;
  kind: string;
  summary: string;
  /** Whether cleanup frees what `down` needs, so that the migration cannot be reverted afterwards. */
  isFinalAfterCleanup: boolean;
  /** Whether the migration leaves nothing for cleanup. */
  keepsNoCopy: boolean;
  /** Only in a plan: why it would be refused, as things stand now. */
  refusal?: string;
  /** Only in a plan. */
  warnings?: string[];
  /** Only in the plan of a migration that would break code which does not use keyshard. */
  rehearsal?: Rehearsal;
}

export type Direction = 'up' | 'down' | 'cleanup';

/** Writes a migration's new state to the ledger. Null removes its entry. */
type RecordState = (
  change: Pick<LedgerEntry, 'state' | 'cleanup' | 'isFinal' | 'keptNothing'> | null,
) => Promise<void>;

/** Takes one migration in one direction, and keeps its entry in the ledger true at every moment. */
type Step = (context: RunContext, one: Runnable, record: RecordState) => Promise<Effects>;

const LOCK_POLL_MS = 100;
/** How long `maintain` waits for the ledger's lock: longer than it takes a dead run to lose it. */
const MAINTAIN_WAITS_MS = 4000;

function outcomeOf({ name, file }: Runnable, effects: Effects): MigrationOutcome {
  const { kind, summary, isFinalAfterCleanup, keepsNoCopy = false } = file.migration;
  return {
    name,
    kind,
    summary,
    isFinalAfterCleanup,
    keepsNoCopy,
    splits: [],
    lists: [],
    others: [],
    bytesByPart: {},
    extraBytes: 0,
    ...effects,
  };
}

const apply: Step = async (context, { file, entry }, record) => {
  const { journal } = context;
  await record({ state: 'applying', cleanup: 'due' });
  const effects = await file.migration.up(context).catch(async (error: unknown) => {
    // A migration that was refused before it changed anything goes back to the state that it had.
    const wasRefused = hasCode(error, 'MOVE_REFUSED', 'KEY_NOT_FOUND');
    if (wasRefused && context.keysChanged === 0 && (await journal.isEmpty())) await record(entry ?? null);
    throw error;
  });
  if (file.migration.keepsNoCopy) {
    const isFinal = file.migration.isFinalAfterCleanup && !(await journal.isEmpty());
    await record({ state: 'applied', cleanup: 'done', isFinal });
  } else {
    // If there was an entry already, earlier runs may have kept copies that these effects do not show.
    const keptNothing = effects.keepsNoCopy && !entry;
    await record({ state: 'applied', cleanup: 'due', ...(keptNothing && { keptNothing }) });
  }
  return effects;
};

const revert: Step = async (context, { file, entry }, record) => {
  await record({ state: 'reverting', cleanup: 'due' });
  const effects = await file.migration.down(context).catch(async (error: unknown) => {
    // `down` throws IRREVERSIBLE before it changes anything, so the entry goes back to what it was.
    if (hasCode(error, 'IRREVERSIBLE')) await record(entry!);
    throw error;
  });
  const isResumed = entry!.state === 'reverting';
  const keptNothing = (effects.keepsNoCopy ?? file.migration.keepsNoCopy) && !isResumed;
  await record({ state: 'reverted', cleanup: 'due', ...(keptNothing && { keptNothing }) });
  return effects;
};

const cleanUp: Step = async (context, one, record) => {
  const { journal } = context;
  const { migration } = one.file;
  const entry = one.entry!;
  const isReverted = entry.state === 'reverted';
  const freesWhatDownNeeds = !isReverted && migration.isFinalAfterCleanup;
  const isFinal = entry.isFinal || (freesWhatDownNeeds && !(await journal.isEmpty()));
  await migration.checkCleanup?.(context);
  // `isFinal` is recorded before anything is freed. Otherwise, after a cleanup that was killed halfway, `down` would
  // take the old data to be whole.
  await record({ ...entry, isFinal });
  const effects = await migration.cleanup(context);
  if (isReverted || isFinal) await journal.erase();
  await record(isReverted ? null : { ...entry, isFinal, cleanup: 'done' });
  return effects;
};

/** Takes a step, and puts the migration's name in front of its error. */
async function takeStep(step: Step, run: Run, one: Runnable): Promise<MigrationOutcome> {
  const { ledger } = run;
  const { checksum, migration } = one.file;
  const record: RecordState = (change) =>
    ledger.write(one.name, change && { at: Date.now(), ...change, kind: migration.kind, checksum });
  const context = new RunContext(run, one);
  try {
    return outcomeOf(one, await step(context, one, record));
  } catch (error) {
    const failure = explain(error, ledger.key, 'read');
    if (!(failure instanceof KeyshardError)) throw failure;
    throw new KeyshardError(failure.code, `${one.name}: ${failure.message}`, { cause: failure });
  } finally {
    context.end();
  }
}

/**
 * Plans one migration. If it would be refused, the reason goes into the outcome. An interruption, Redis being
 * unavailable, and any error that is not a KeyshardError are thrown.
 */
async function planOne(run: Run, one: Runnable): Promise<MigrationOutcome> {
  const context = new RunContext(run, one);
  let outcome: MigrationOutcome;
  try {
    outcome = outcomeOf(one, await one.file.migration.plan(context));
  } catch (error) {
    if (!(error instanceof KeyshardError) || hasCode(error, 'UNAVAILABLE', 'INTERRUPTED')) throw error;
    outcome = { ...outcomeOf(one, noEffects()), refusal: error.message };
  }
  return { ...outcome, warnings: await context.warnings(), rehearsal: context.rehearsal };
}

/** Runs migration files. A killed run resumes, and a second run at the same time waits for the first. */
export class Migrator {
  private readonly connection: Connection;
  private readonly checkSignal: Checkpoint;
  private readonly rehearsals: Rehearsals;
  private files: Promise<MigrationFile[]> | undefined;

  constructor(
    client: RedisClient,
    private readonly options: MigratorOptions = {},
  ) {
    checkMigratorOptions(options);
    this.connection = connectionOf(client);
    this.rehearsals = new Rehearsals(this.connection, options);
    this.checkSignal = stopOn(options.signal, 'Every key works. Run the same command again to resume.');
  }

  status(): Promise<MigrationStatus[]> {
    return this.withLedger(async (ledger) => (await this.known(ledger)).map(statusOf));
  }

  /** What `up` would do. It rehearses, changes no data, and plans each migration against the data as it is now. */
  plan(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.withLedger(async (ledger) => {
      const outcomes: MigrationOutcome[] = [];
      const chosen = await this.choose(ledger, 'up', range);
      const run = await this.startRun(ledger, 'plan', chosen);
      this.rehearsals.forgetAll();
      for (const one of chosen) outcomes.push(await planOne(run, one));
      await this.rehearsals.keepOnlyClean();
      return outcomes;
    });
  }

  /** The migrations that a command would take, in its order. */
  preview(direction: Direction, range: Range = {}): Promise<MigrationOutcome[]> {
    return this.withLedger(async (ledger) =>
      (await this.choose(ledger, direction, range)).map((one) => outcomeOf(one, noEffects())),
    );
  }

  up(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.run('up', range, apply);
  }

  down(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.run('down', range, revert);
  }

  /** Frees the old copies that migrations kept. After it, a `boundList` cannot be reverted. */
  cleanup(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.run('cleanup', range, cleanUp);
  }

  /** Keeps the applied migrations true for keys that have grown since, finishes abandoned moves, and frees what is due. */
  async maintain(options: MaintainOptions = {}): Promise<MaintenanceReport> {
    onlyKnownOptions('maintain', options, ['retentionMs']);
    const retentionMs = wholeNumber('retentionMs', options.retentionMs ?? DEFAULT_RETENTION_MS, 0);
    // A deploy may have added files since the last run.
    this.files = undefined;
    return this.withLedger(async (ledger) => {
      const report = emptyReport();
      // A broken file or a wrong ledger is refused before a lock is written.
      await this.known(ledger);
      if (!(await this.lock(ledger, MAINTAIN_WAITS_MS))) return report;
      try {
        const known = await this.known(ledger);
        refuseEdited(known);
        const begun = begunMigrations(known);
        // A ledger with none of the files is probably the wrong one. That counts as a failure, or a scheduled run would
        // look as if it had nothing to do.
        if (known.length > 0 && known.every(({ entry }) => !entry)) {
          const detail = `The ledger ${quoted(ledger.key)} has none of these migrations. Run them, or check the database and --key-prefix.`;
          addAction(report, { migration: known[0]!.name, key: null, action: 'failed', detail });
        }
        const run = await this.startRun(ledger, 'maintain', begun);
        await maintainAll(run, begun, retentionMs, report);
        return { ...report, ran: true };
      } finally {
        this.rehearsals.forgetAll();
        await ledger.unlock();
      }
    });
  }

  private run(direction: Direction, range: Range, step: Step): Promise<MigrationOutcome[]> {
    return this.withLedger(async (ledger) => {
      // The migrations are chosen before the wait for the lock as well as after it, so that two runs of `down` at once
      // revert one migration, not two.
      const intended = (await this.choose(ledger, direction, range)).map(({ name }) => name);
      if (intended.length === 0 && !this.options.acceptEdits) return [];
      await this.lock(ledger);
      try {
        await this.acceptEdits(ledger);
        const outcomes: MigrationOutcome[] = [];
        const chosen =
          intended.length === 0 ? [] : await this.choose(ledger, direction, { to: intended.at(-1)! });
        const run = await this.startRun(ledger, direction, chosen);
        for (const one of chosen.filter(({ name }) => intended.includes(name))) {
          outcomes.push(await takeStep(step, run, one));
        }
        return outcomes;
      } finally {
        this.rehearsals.forgetAll();
        await ledger.unlock();
      }
    });
  }

  private async withLedger<Result>(use: (ledger: Ledger) => Promise<Result>): Promise<Result> {
    const ledger = new Ledger(this.connection, this.options.ledger);
    return explained(ledger.key, 'read', () => use(ledger));
  }

  /**
   * The migrations in the folder and in the ledger. If the default folder is missing and the ledger is empty, the user
   * simply has none. For `up` a missing folder is still an error, since the likelier cause is the wrong working
   * directory.
   */
  private async known(ledger: Ledger, direction?: Direction): Promise<Known[]> {
    const { dir = DEFAULT_FOLDER } = this.options;
    const entries = await ledger.entries();
    if (direction !== 'up' && entries.size === 0 && dir === DEFAULT_FOLDER && !existsSync(dir)) return [];
    this.files ??= loadMigrations(dir);
    return combine(await this.files, entries);
  }

  private async choose(ledger: Ledger, direction: Direction, range: Range): Promise<Runnable[]> {
    onlyKnownOptions(direction, range, ['to', 'step']);
    const known = await this.known(ledger, direction);
    if (!this.options.acceptEdits) refuseEdited(known);
    if (direction === 'up') return toApply(known, range);
    if (direction === 'down') return toRevert(known, range, this.options);
    return toCleanUp(known, range);
  }

  private async acceptEdits(ledger: Ledger): Promise<void> {
    if (!this.options.acceptEdits) return;
    for (const one of await this.known(ledger)) {
      if (statusOf(one).edited) await ledger.write(one.name, { ...one.entry!, checksum: one.file!.checksum });
    }
  }

  /** Waits for the ledger's lock. False if it is still another run's after `limitMs`. */
  private async lock(ledger: Ledger, limitMs = Infinity): Promise<boolean> {
    for (let attempt = 0; !(await ledger.tryLock()); attempt++) {
      if (attempt * LOCK_POLL_MS > limitMs) return false;
      if (attempt === 0) this.options.onNotice?.('Waiting for another run of the migrations.');
      await this.checkSignal(null);
      await sleep(LOCK_POLL_MS);
    }
    return true;
  }

  private async startRun(ledger: Ledger, purpose: Run['purpose'], chosen: readonly Runnable[]): Promise<Run> {
    const { connection, options, rehearsals, checkSignal } = this;
    for (const { name, file } of chosen) {
      const { database = connection.database } = file.migration.options as InDatabase;
      if (database !== connection.database) {
        throw new KeyshardError(
          'BAD_MIGRATION',
          `${name} is for database ${database}, and this connection uses ${connection.database}. Put /${database} in the URL. Nothing was run.`,
        );
      }
    }
    const files = (await this.known(ledger)).flatMap(({ file }) => file ?? []);
    const named = files.flatMap(({ migration }) => namedKeyOf(migration) ?? []);
    const namedKeys = new Set(named.map((key) => connection.fullKey(key)));
    return {
      connection,
      options,
      rehearsals,
      checkSignal,
      ledger,
      purpose,
      namedKeys,
      chosen: chosen.map(({ file }) => file.migration),
    };
  }
}

/** One run of `Migrator.maintain`. */
export function maintain(
  client: RedisClient,
  { retentionMs, ...options }: MigratorOptions & MaintainOptions = {},
): Promise<MaintenanceReport> {
  return new Migrator(client, options).maintain({ retentionMs });
}
