import { type Command, Option } from 'commander';
import { KeyshardError } from '../../errors';
import { DEFAULT_FOLDER } from '../../migrations/files';
import { DEFAULT_LEDGER } from '../../migrations/ledger';
import { type Direction, type MigrationOutcome, Migrator } from '../../migrations/migrator';
import type { MigrationStatus, Range } from '../../migrations/order';
import { createMigration, type Kind, KINDS } from '../../migrations/template';
import { formatCount } from '../../quantities';
import { type Context, defineAction, parseCount, withRehearsal } from '../context';
import { show, table } from '../output';
import { describeMigrationPlan, describeMigrationResult } from '../plan-text';

export interface MigratorFlags {
  dir: string;
  ledger: string;
  rehearse?: number;
  rate?: number;
  acceptEdits?: boolean;
  skipIrreversible?: boolean;
  allowDirectCalls?: boolean;
}

interface Flags extends MigratorFlags {
  to?: string;
  step?: number;
}

const WORDING = {
  up: { help: 'run the pending migrations', verb: 'Applied' },
  down: { help: 'revert the last migration', verb: 'Reverted' },
  cleanup: { help: 'free the old copies that migrations kept', verb: 'Cleaned up' },
};

function subcommand(parent: Command, name: string, description: string): Command {
  return parent
    .command(name)
    .description(description)
    .option('--dir <folder>', 'where the migration files are', DEFAULT_FOLDER);
}

function withLedger(command: Command): Command {
  return command.option('--ledger <key>', 'the key of the ledger', DEFAULT_LEDGER);
}

function withRange(command: Command): Command {
  return withLedger(command)
    .option('--to <name>', 'go up to and including this migration; for down, 0 means all')
    .option('--step <n>', 'take this many migrations', parseCount)
    .option('--accept-edits', 'go on although files have changed since they ran');
}

function rangeOf({ to, step }: Flags): Range {
  return { to: to === '0' ? 0 : to, step };
}

/** `totals` may come to hold how many keys each migration will change. */
export async function migratorFor(
  context: Context<MigratorFlags>,
  totals = new Map<string, number>(),
): Promise<Migrator> {
  const { dir, ledger, rate, acceptEdits, skipIrreversible, allowDirectCalls } = context.flags;
  const client = await context.connectAsApplication();
  const { signal, onNotice } = context.observers;
  return new Migrator(client, {
    dir,
    ledger,
    rate,
    acceptEdits,
    skipIrreversible,
    allowDirectCalls,
    rehearseMs: context.flags.rehearse,
    signal,
    onNotice,
    onKeys: (changed, name) =>
      context.display.onStatus(
        `${name}: ${formatCount(changed)}${totals.has(name) ? ` of ${formatCount(totals.get(name)!)}` : ''} keys`,
      ),
    onProgress: (progress, key) => context.display.onProgress(progress, show(key)),
  });
}

function describeIntent(direction: Direction, outcome: MigrationOutcome): string[] {
  if (direction === 'up') return describeMigrationPlan(outcome);
  const warning =
    direction === 'cleanup' && outcome.isFinalAfterCleanup ? ' After this it cannot be reverted.' : '';
  return [
    `${direction === 'down' ? 'Revert' : 'Free the old copies of'} ${outcome.name}: ${outcome.kind}, ${outcome.summary}.${warning}`,
  ];
}

function statusRow({ name, kind, state, awaitsCleanup, edited, fileMissing, at }: MigrationStatus): string[] {
  const notes = [
    edited && 'EDITED after it ran',
    fileMissing && 'its file is missing',
    awaitsCleanup && `awaits cleanup${fileMissing ? ', for which the file must be put back' : ''}`,
  ];
  return [name, kind, state, at === null ? '' : new Date(at).toISOString(), notes.filter(Boolean).join('; ')];
}

function addDirection(migrate: Command, direction: Direction): void {
  const { help, verb } = WORDING[direction];
  const command = withRange(subcommand(migrate, direction, help));
  if (direction !== 'cleanup') {
    withRehearsal(command.option('--rate <elements/s>', 'go no faster than this', parseCount));
  }
  if (direction === 'down') {
    command.option('--skip-irreversible', 'leave applied what cannot be reverted, and go on');
  }
  defineAction<Flags>(command, { changesData: true }, async (context) => {
    const totals = new Map<string, number>();
    const [migrator, range] = [await migratorFor(context, totals), rangeOf(context.flags)];
    const intended = await (direction === 'up' ? migrator.plan(range) : migrator.preview(direction, range));
    if (intended.length === 0 && !context.flags.acceptEdits) {
      return context.result({ migrations: [] }, [
        direction === 'down'
          ? 'Nothing to do. If migrations have run, check the database and --key-prefix.'
          : 'Nothing to do.',
      ]);
    }

    if (direction === 'up') intended.forEach(({ name, changed }) => totals.set(name, changed));
    const first = intended.find(({ rehearsal }) => rehearsal?.callers.length);
    if (first) {
      throw new KeyshardError(
        'MOVE_REFUSED',
        `${first.name}: ${[first.refusal, ...first.warnings!].join(' ')}`,
      );
    }

    await context.confirm(
      intended.length > 0
        ? intended.flatMap((outcome) => describeIntent(direction, outcome))
        : ['Record the edited files as they are now.'],
    );
    // Only what was agreed to, even if another run has changed the ledger since.
    const migrations = await migrator[direction](intended.length > 0 ? { to: intended.at(-1)!.name } : range);
    const next =
      direction !== 'cleanup' && migrations.some(({ changed, keepsNoCopy }) => changed > 0 && !keepsNoCopy)
        ? ['Old copies stay until `keyshard migrate cleanup`.']
        : [];
    context.result(
      { migrations },
      migrations.length > 0
        ? ['', ...migrations.flatMap((outcome) => describeMigrationResult(outcome, verb)), ...next]
        : ['Nothing is left to do.'],
    );
  });
}

export function addMigrate(program: Command): void {
  const migrate = program.command('migrate').description('run migration files');

  defineAction<Flags>(
    withRehearsal(
      withRange(subcommand(migrate, 'plan', 'rehearse, show what up would do, and write nothing')),
    ),
    {},
    async (context) => {
      const migrations = await (await migratorFor(context)).plan(rangeOf(context.flags));
      context.result(
        { migrations },
        migrations.length > 0 ? migrations.flatMap(describeMigrationPlan) : ['Nothing to do.'],
      );
      if (migrations.some(({ refusal }) => refusal)) process.exitCode = 1;
    },
  );

  for (const direction of ['up', 'down', 'cleanup'] as const) addDirection(migrate, direction);

  defineAction<Flags>(
    withLedger(subcommand(migrate, 'status', 'show which migrations have run')),
    {},
    async (context) => {
      const migrations = await (await migratorFor(context)).status();
      context.result(
        { migrations },
        migrations.length > 0
          ? table([['name', 'kind', 'state', 'since', ''], ...migrations.map(statusRow)])
          : ['There are no migrations.'],
      );
      if (migrations.some(({ edited }) => edited)) process.exitCode = 1;
    },
  );

  const create = subcommand(migrate, 'create <name>', 'write a new migration file')
    .addOption(new Option('--kind <kind>', 'the kind of migration').choices(KINDS).default('shardHash'))
    .option('--js', 'write JavaScript instead of TypeScript');
  defineAction<{ dir: string; kind: Kind; js?: boolean }>(create, {}, async (context, name) => {
    const { dir, kind, js } = context.flags;
    const path = await createMigration(name, { dir, kind, js });
    context.result({ path }, [`Wrote ${path}. Fill it in, then run \`keyshard migrate plan\`.`]);
  });
}
