import { setTimeout as sleep } from 'node:timers/promises';
import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions, wholeNumber } from '../arguments';
import { hasCode, KeyshardError } from '../errors';
import { type Rehearsal, rehearsalMs, type RehearsalOptions } from '../move/rehearsal/rehearse';
import { checkPaceOptions, type Checkpoint, type PaceOptions, stopOn } from '../pacing/pacer';
import type { RedisClient } from '../redis/client';
import type { Connection } from '../redis/connection';
import { explain, explained } from '../redis/failures';
import { quoted } from '../redis/quoting';
import { loadMigrations, type MigrationFile } from './files';
import { type Entry, Ledger } from './ledger';
import {
  addAction,
  DEFAULT_RETENTION_MS,
  emptyReport,
  maintainAll,
  type MaintenanceReport,
} from './maintenance';
import { type Details, type Effects, type MigrationProgress, noEffects } from './migration';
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
import type { InDatabase } from './selection';

export interface MigratorOptions extends PaceOptions, RehearsalOptions {
  /** Default 'migrations'. */
  dir?: string;
  /** The ledger's key. Default 'keyshard:migrations'; services that share a Redis each need their own. */
  ledger?: string;
  /** Record the present text of files that changed after they ran, instead of refusing to go on. */
  acceptEdits?: boolean;
  /** `down` passes over the migrations that cannot be reverted, and leaves them applied. */
  skipIrreversible?: boolean;
  onProgress?: MigrationProgress;
  /** How many keys a migration has changed so far. */
  onKeys?: (changed: number, migration: string) => void;
  onNotice?: (notice: string) => void;
}

export interface MaintainOptions {
  /** How long old copies are kept. Default: a day. */
  retentionMs?: number;
}

export interface MigrationOutcome extends Effects, Details {
  name: string;
  kind: string;
  summary: string;
  /** Cleanup frees what `down` needs. */
  isFinalAfterCleanup: boolean;
  /** It leaves nothing for cleanup. */
  keepsNoCopy: boolean;
  /** Only in a plan: why it would be refused, as things stand now. */
  refusal?: string;
  /** Only in a plan. */
  warnings?: string[];
  /** Only in the plan of a migration that old code could not live with. */
  rehearsal?: Rehearsal;
}

export type Direction = 'up' | 'down' | 'cleanup';

type Change = Pick<Entry, 'state' | 'cleanup' | 'isFinal'>;

const OPTIONS = [
  'dir',
  'ledger',
  'acceptEdits',
  'skipIrreversible',
  'allowDirectCalls',
  'rehearseMs',
  'onKeys',
  'rate',
  'maxWaitMs',
  'signal',
  'onProgress',
  'onNotice',
];
const CHOOSERS = { up: toApply, down: toRevert, cleanup: toCleanUp };
const LOCK_POLL_MS = 100;
/** Longer than a dead run holds the lock. */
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
    onlyKnownOptions('Migrator', options, OPTIONS);
    checkPaceOptions(options);
    this.connection = connectionOf(client);
    this.rehearsals = new Rehearsals(this.connection, options);
    rehearsalMs(options);
    this.checkSignal = stopOn(options.signal, 'Every key works. Run the same command again to resume.');
  }

  status(): Promise<MigrationStatus[]> {
    return this.withLedger(async (ledger) => (await this.known(ledger)).map(statusOf));
  }

  /** What `up` would do. It rehearses, writes nothing, and plans each migration against the data as it is now. */
  plan(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.withLedger(async (ledger) => {
      const outcomes: MigrationOutcome[] = [];
      const chosen = await this.choose(ledger, 'up', range);
      const run = await this.startRun(ledger, 'plan', chosen);
      await this.rehearsals.forget(false);
      for (const one of chosen) {
        const context = new RunContext(run, one);
        const outcome = await one.file.migration.plan(context).then(
          (effects) => outcomeOf(one, effects),
          (error: unknown) => {
            if (!(error instanceof KeyshardError) || hasCode(error, 'UNAVAILABLE', 'INTERRUPTED')) {
              throw error;
            }
            return { ...outcomeOf(one, noEffects()), refusal: error.message };
          },
        );
        outcomes.push({ ...outcome, warnings: await context.warnings(), rehearsal: context.rehearsal });
      }
      await this.rehearsals.forget(true);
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
    return this.run('up', range, async (context, { file, entry }, record) => {
      await record({ state: 'applying', cleanup: 'due' });
      const effects = await file.migration.up(context).catch(async (error: unknown) => {
        const hasBegun =
          context.keysChanged > 0 ||
          !hasCode(error, 'MOVE_REFUSED', 'KEY_NOT_FOUND') ||
          !(await context.journal.isEmpty());
        if (!hasBegun) await record(entry ?? null);
        throw error;
      });
      const { keepsNoCopy, isFinalAfterCleanup } = file.migration;
      await record(
        keepsNoCopy
          ? {
              state: 'applied',
              cleanup: 'done',
              isFinal: isFinalAfterCleanup && !(await context.journal.isEmpty()),
            }
          : { state: 'applied', cleanup: 'due' },
      );
      return effects;
    });
  }

  down(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.run('down', range, async (context, { file, entry }, record) => {
      await record({ state: 'reverting', cleanup: 'due' });
      const effects = await file.migration.down(context).catch(async (error: unknown) => {
        // It refused before it changed anything.
        if (hasCode(error, 'IRREVERSIBLE')) await record(entry!);
        throw error;
      });
      await record({ state: 'reverted', cleanup: 'due' });
      return effects;
    });
  }

  /** Frees the old copies that migrations kept. After it, a `boundList` cannot be reverted. */
  cleanup(range: Range = {}): Promise<MigrationOutcome[]> {
    return this.run('cleanup', range, async (context, { file, entry }, record) => {
      const [isReverted, { journal }] = [entry!.state === 'reverted', context];
      const isFinal =
        entry!.isFinal || (!isReverted && file.migration.isFinalAfterCleanup && !(await journal.isEmpty()));
      await file.migration.checkCleanup?.(context);
      // Recorded before anything is freed, so that a killed cleanup cannot pass for none.
      await record({ ...entry!, isFinal });
      const effects = await file.migration.cleanup(context);
      if (isReverted || isFinal) await journal.erase();
      await record(isReverted ? null : { ...entry!, isFinal, cleanup: 'done' });
      return effects;
    });
  }

  /** Keeps the applied migrations true for keys that have grown since, finishes abandoned moves, and frees what is due. */
  async maintain(options: MaintainOptions = {}): Promise<MaintenanceReport> {
    onlyKnownOptions('maintain', options, ['retentionMs']);
    const retentionMs = wholeNumber('retentionMs', options.retentionMs ?? DEFAULT_RETENTION_MS, 0);
    // A deploy may have added files since the last run.
    this.files = undefined;
    return this.withLedger(async (ledger) => {
      const report = emptyReport();
      await this.known(ledger);
      if (!(await this.lock(ledger, MAINTAIN_WAITS_MS))) return report;
      try {
        const known = await this.known(ledger);
        refuseEdited(known);
        const begun = begunMigrations(known);
        // From cron, the wrong ledger must not look like a quiet night.
        if (known.length > 0 && known.every(({ entry }) => !entry)) {
          const detail = `The ledger ${quoted(ledger.key)} has none of these migrations. Run them, or check the database and --key-prefix.`;
          addAction(report, { migration: known[0]!.name, key: null, action: 'failed', detail });
        }
        await maintainAll(await this.startRun(ledger, 'maintain', begun), begun, retentionMs, report);
        return { ...report, ran: true };
      } finally {
        await this.rehearsals.forget(false);
        await ledger.unlock();
      }
    });
  }

  private run(
    direction: Direction,
    range: Range,
    step: (
      context: RunContext,
      one: Runnable,
      record: (change: Change | null) => Promise<void>,
    ) => Promise<Effects>,
  ): Promise<MigrationOutcome[]> {
    return this.withLedger(async (ledger) => {
      // Chosen before the wait too, so that two runs of `down` at once revert one migration, not two.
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
          const { checksum, migration } = one.file;
          const record = (change: Change | null): Promise<void> =>
            ledger.write(one.name, change && { at: Date.now(), ...change, kind: migration.kind, checksum });
          const context = new RunContext(run, one);
          const effects = await step(context, one, record)
            .finally(() => context.end())
            .catch((error: unknown) => {
              const failure = explain(error, ledger.key, 'read');
              throw failure instanceof KeyshardError
                ? new KeyshardError(failure.code, `${one.name}: ${failure.message}`, { cause: failure })
                : failure;
            });
          outcomes.push(outcomeOf(one, effects));
        }
        return outcomes;
      } finally {
        await this.rehearsals.forget(false);
        await ledger.unlock();
      }
    });
  }

  private async withLedger<Result>(use: (ledger: Ledger) => Promise<Result>): Promise<Result> {
    const ledger = new Ledger(this.connection, this.options.ledger);
    return explained(ledger.key, 'read', () => use(ledger));
  }

  private async known(ledger: Ledger): Promise<Known[]> {
    return combine(await (this.files ??= loadMigrations(this.options.dir)), await ledger.entries());
  }

  private async choose(ledger: Ledger, direction: Direction, range: Range): Promise<Runnable[]> {
    onlyKnownOptions(direction, range, ['to', 'step']);
    const known = await this.known(ledger);
    if (!this.options.acceptEdits) refuseEdited(known);
    return CHOOSERS[direction](known, range, this.options.skipIrreversible);
  }

  private async acceptEdits(ledger: Ledger): Promise<void> {
    for (const one of this.options.acceptEdits ? await this.known(ledger) : []) {
      if (statusOf(one).edited) await ledger.write(one.name, { ...one.entry!, checksum: one.file!.checksum });
    }
  }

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
    const named = (await this.files!).flatMap(
      ({ migration }) => (migration.options as { key?: string | Buffer }).key ?? [],
    );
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
