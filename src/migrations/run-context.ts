import { KeyshardError } from '../errors';
import { libraryOf, warningAbout } from '../move/plan/libraries';
import { Backstop } from '../move/rehearsal/backstop';
import { describeCallers } from '../move/rehearsal/advice';
import { refuseCallers, type Rehearsal } from '../move/rehearsal/rehearse';
import { type Checkpoint, Pacer } from '../pacing/pacer';
import { type Bytes, toName } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import type { Journal } from './journal';
import { type Ledger, migrationId } from './ledger';
import type { Migration, MigrationContext } from './migration';
import type { MigratorOptions } from './options';
import type { Runnable } from './order';
import type { Rehearsals } from './rehearsals';
import { namedKeyOf } from './selection';

/**
 * How many of a pattern's keys are checked for belonging to a third-party library, such as a job queue. A pattern's
 * keys are much alike, so a few will do.
 */
const KEYS_ASKED_ABOUT = 50;

/** What the migrations of one command share. */
export interface Run {
  readonly connection: Connection;
  readonly options: MigratorOptions;
  readonly purpose: 'plan' | 'up' | 'down' | 'cleanup' | 'maintain';
  readonly ledger: Ledger;
  readonly rehearsals: Rehearsals;
  readonly checkSignal: Checkpoint;
  /** The migrations that the command takes. */
  readonly chosen: readonly Migration[];
  /** The keys that the folder's migrations name in full. */
  readonly namedKeys: ReadonlySet<Bytes>;
}

/** The context of one migration during one command. */
export class RunContext implements MigrationContext {
  readonly connection: Connection;
  readonly id: string;
  readonly ledgerKey: Bytes;
  readonly journal: Journal;
  readonly earlier: readonly Migration[];
  readonly isPlan: boolean;
  readonly pacer: Pacer;
  rehearsal: Rehearsal | undefined;
  keysChanged = 0;
  /** The first few keys that the migration changed, or in a plan would change. */
  private readonly examples: Bytes[] = [];
  private readonly noticesGiven = new Set<string>();
  /** Resolves once the rehearsal has found no caller, and rejects if it has found one. */
  private rehearsed: Promise<void> | undefined;
  private backstop: Backstop | undefined;

  constructor(
    private readonly run: Run,
    private readonly one: Runnable,
  ) {
    const { connection, ledger, purpose, options } = run;
    this.connection = connection;
    this.id = migrationId(one.name);
    this.ledgerKey = ledger.key;
    this.journal = ledger.journal(one.name);
    this.earlier = one.earlier;
    this.isPlan = purpose === 'plan';
    const needsMemory = !this.isPlan && purpose !== 'cleanup' && one.file.migration.needsMemory;
    this.pacer = new Pacer(connection, {
      rate: this.isPlan ? undefined : options.rate,
      maxWaitMs: options.maxWaitMs,
      ignoreMemory: !needsMemory,
    });
  }

  readonly checkpoint: Checkpoint = async (waitingFor) => {
    await this.run.checkSignal(null);
    if (waitingFor) this.notice(`Backing off: ${waitingFor}.`);
    if (!this.isPlan) await this.run.ledger.assertLocked();
    if (!(await this.backstop?.poll())) return;
    throw new KeyshardError(
      'MOVE_STOPPED',
      `It stopped, because calls on its keys are failing: ${describeCallers(this.backstop!.callers)} Then run this again, or run \`keyshard migrate down\`.`,
    );
  };

  runnerOptions(key: Bytes): ReturnType<MigrationContext['runnerOptions']> {
    const { maxWaitMs, allowDirectCalls, signal, onProgress } = this.run.options;
    const { pacer, notice } = this;
    return {
      pacer,
      maxWaitMs,
      allowDirectCalls,
      rehearseMs: 0,
      signal,
      onNotice: notice,
      onProgress: (progress) => onProgress?.(progress, toName(key)),
    };
  }

  isNamed(key: Bytes): boolean {
    return this.run.namedKeys.has(key);
  }

  beforeFence(): Promise<void> {
    this.rehearsed ??= this.rehearse();
    return this.rehearsed;
  }

  onKeyChanged(key: Bytes): void {
    this.keysChanged++;
    if (this.examples.length < KEYS_ASKED_ABOUT) this.examples.push(key);
    if (!this.isPlan) this.run.options.onKeys?.(this.keysChanged, this.one.name);
  }

  /** The warnings for a plan: keys that belong to a third-party library, and what the rehearsal could not see. */
  async warnings(): Promise<string[]> {
    const { connection, examples } = this;
    const named = namedKeyOf(this.one.file.migration);
    const keys = named === undefined ? examples : [connection.fullKey(named)];
    const libraries = await Promise.all(keys.map((key) => libraryOf(connection, key)));
    const warningByLibrary = new Map<string, string>();
    for (const [at, library] of libraries.entries()) {
      if (!library || warningByLibrary.has(library.name)) continue;
      warningByLibrary.set(library.name, warningAbout(keys[at]!, library));
    }
    return [...warningByLibrary.values(), ...(this.rehearsal?.notices ?? [])];
  }

  end(): void {
    this.backstop?.stop();
  }

  private async rehearse(): Promise<void> {
    const { connection, rehearsals, chosen, options } = this.run;
    const { migration } = this.one.file;
    this.rehearsal = await rehearsals.of(migration, chosen);
    if (this.rehearsal) refuseCallers(this.rehearsal);
    if (this.isPlan || options.allowDirectCalls) return;
    this.rehearsal?.notices.forEach(this.notice);
    this.backstop = new Backstop(connection, migration.watched!(connection), this.notice);
  }

  readonly notice = (text: string): void => {
    if (!this.noticesGiven.has(text)) this.run.options.onNotice?.(text);
    this.noticesGiven.add(text);
  };
}
