import { type Command, Option } from 'commander';
import { KeyshardError } from '../../errors';
import type { Direction, MigrationOutcome } from '../../migrations/migrator';
import type { MigrationStatus, Range } from '../../migrations/order';
import { createMigration, type Kind, KINDS } from '../../migrations/template';
import { type Context, defineAction } from '../context';
import { addFolderFlag, addLedgerFlag, addRehearsalFlags, parseCount } from '../flags';
import { type MigratorFlags, migratorFor } from '../migrator';
import { table } from '../output';
import { describeMigrationPlan, describeMigrationResult } from '../plan-text';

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
  const command = parent.command(name).description(description);
  addFolderFlag(command);
  return command;
}

function addRangeFlags(command: Command): void {
  addLedgerFlag(command);
  command
    .option('--to <name>', 'go up to and including this migration; for down, 0 means all')
    .option('--step <n>', 'take this many migrations', parseCount)
    .option('--accept-edits', 'go on although files have changed since they ran');
}

function rangeOf({ to, step }: Flags): Range {
  return { to: to === '0' ? 0 : to, step };
}

function describeIntent(direction: Direction, outcome: MigrationOutcome): string[] {
  if (direction === 'up') return describeMigrationPlan(outcome);
  const subject = `${outcome.name}: ${outcome.kind}, ${outcome.summary}`;
  if (direction === 'down') return [`Revert ${subject}.`];
  const warning = outcome.isFinalAfterCleanup ? ' After this it cannot be reverted.' : '';
  return [`Free the old copies of ${subject}.${warning}`];
}

function describeResults(direction: Direction, outcomes: MigrationOutcome[]): string[] {
  if (outcomes.length === 0) return ['Nothing is left to do.'];
  const lines = [
    '',
    ...outcomes.flatMap((outcome) => describeMigrationResult(outcome, WORDING[direction].verb)),
  ];
  const keptCopies = outcomes.some(({ changed, keepsNoCopy }) => changed > 0 && !keepsNoCopy);
  if (direction !== 'cleanup' && keptCopies) lines.push('Old copies stay until `keyshard migrate cleanup`.');
  return lines;
}

/** Refuses the whole run if the rehearsal of any migration has seen a caller that would break. */
function assertNoCallerBreaks(intended: MigrationOutcome[]): void {
  const refused = intended.find(({ rehearsal }) => rehearsal?.callers.length);
  if (!refused) return;
  const reasons = [refused.refusal, ...refused.warnings!];
  throw new KeyshardError('MOVE_REFUSED', `${refused.name}: ${reasons.join(' ')}`);
}

/** Refuses the run if it would now take a migration that the operator was not asked about. */
function assertAllAgreed(due: MigrationOutcome[], intended: MigrationOutcome[]): void {
  const added = due.find(({ name }) => !intended.some((other) => other.name === name));
  if (!added) return;
  throw new KeyshardError(
    'MOVE_REFUSED',
    `Another run has changed the ledger, so this one would take ${added.name} too. Nothing was changed.`,
  );
}

/** Works out what would be done, asks the operator, and does it. */
async function runDirection(context: Context<Flags>, direction: Direction): Promise<void> {
  const totals = new Map<string, number>();
  const migrator = await migratorFor(context, totals);
  const range = rangeOf(context.flags);
  const intended = await (direction === 'up' ? migrator.plan(range) : migrator.preview(direction, range));
  const last = intended.at(-1);
  if (!last && !context.flags.acceptEdits) {
    const hint = direction === 'down' ? ' If migrations have run, check the database and --key-prefix.' : '';
    context.result({ migrations: [] }, [`Nothing to do.${hint}`]);
    return;
  }
  assertNoCallerBreaks(intended);
  if (direction === 'up') {
    for (const { name, changed } of intended) totals.set(name, changed);
  }

  const intent = intended.flatMap((outcome) => describeIntent(direction, outcome));
  await context.confirm(last ? intent : ['Record the edited files as they are now.']);
  // The run stops at the last migration that the operator agreed to, even if another run has changed the ledger since.
  const agreed = last ? { to: last.name } : range;
  assertAllAgreed(await migrator.preview(direction, agreed), intended);
  const migrations = await migrator[direction](agreed);
  context.result({ migrations }, describeResults(direction, migrations));
}

function addDirection(migrate: Command, direction: Direction): void {
  const command = subcommand(migrate, direction, WORDING[direction].help);
  addRangeFlags(command);
  if (direction !== 'cleanup') {
    command.option('--rate <elements/s>', 'go no faster than this', parseCount);
    addRehearsalFlags(command);
  }
  if (direction === 'down') {
    command.option('--skip-irreversible', 'leave applied what cannot be reverted, and go on');
  }
  defineAction<Flags>(command, { changesData: true }, (context) => runDirection(context, direction));
}

function addPlan(migrate: Command): void {
  const command = subcommand(migrate, 'plan', 'rehearse, show what up would do, and change no data');
  addRangeFlags(command);
  addRehearsalFlags(command);
  defineAction<Flags>(command, {}, async (context) => {
    const migrator = await migratorFor(context);
    const migrations = await migrator.plan(rangeOf(context.flags));
    const lines = migrations.length > 0 ? migrations.flatMap(describeMigrationPlan) : ['Nothing to do.'];
    context.result({ migrations }, lines);
    if (migrations.some(({ refusal }) => refusal)) process.exitCode = 1;
  });
}

function statusRow({ name, kind, state, awaitsCleanup, edited, fileMissing, at }: MigrationStatus): string[] {
  const notes: string[] = [];
  if (edited) notes.push('EDITED after it ran');
  if (fileMissing) notes.push('its file is missing');
  if (awaitsCleanup) {
    notes.push(fileMissing ? 'awaits cleanup, for which the file must be put back' : 'awaits cleanup');
  }
  const since = at === null ? '' : new Date(at).toISOString();
  return [name, kind, state, since, notes.join('; ')];
}

function addStatus(migrate: Command): void {
  const command = subcommand(migrate, 'status', 'show which migrations have run');
  addLedgerFlag(command);
  defineAction<Flags>(command, {}, async (context) => {
    const migrator = await migratorFor(context);
    const migrations = await migrator.status();
    const rows = [['name', 'kind', 'state', 'since', ''], ...migrations.map(statusRow)];
    context.result({ migrations }, migrations.length > 0 ? table(rows) : ['There are no migrations.']);
    if (migrations.some(({ edited }) => edited)) process.exitCode = 1;
  });
}

function addCreate(migrate: Command): void {
  const command = subcommand(migrate, 'create <name>', 'write a new migration file')
    .addOption(new Option('--kind <kind>', 'the kind of migration').choices(KINDS).default('shardHash'))
    .option('--js', 'write JavaScript instead of TypeScript');
  defineAction<{ dir: string; kind: Kind; js?: boolean }>(command, {}, async (context, name) => {
    const { dir, kind, js } = context.flags;
    const path = await createMigration(name, { dir, kind, js });
    context.result({ path }, [`Wrote ${path}. Fill it in, then run \`keyshard migrate plan\`.`]);
  });
}

export function addMigrate(program: Command): void {
  const migrate = program.command('migrate').description('run migration files');
  addPlan(migrate);
  addDirection(migrate, 'up');
  addDirection(migrate, 'down');
  addDirection(migrate, 'cleanup');
  addStatus(migrate);
  addCreate(migrate);
}
