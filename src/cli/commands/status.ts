import { type Command, Option } from 'commander';
import {
  countAwaitingCollection,
  type KeyStatus,
  keyStatus,
  listKeys,
  type UnreadableKey,
} from '../../inspect/status';
import { describeNotes, describeRefusedCall } from '../../move/plan/noted-needs';
import { describeCall } from '../../protocol/notes';
import { formatBytes, formatCount, plural } from '../../quantities';
import { type Context, defineAction } from '../context';
import { type Fact, facts, show, suggest, table } from '../output';
import { layoutName } from '../plan-text';
import { describeProgress } from '../progress';
import { statusMetrics } from '../reports/status-metrics';

interface Flags {
  fromIndex?: true | string;
  prometheus?: boolean;
}

const LATEST_DATE_MS = 8.64e15;

/** What the keys of each structure are called, in place of shards. */
const PIECES: Partial<Record<string, string>> = {
  'chunked string': 'chunk',
  'split object': 'part',
  counter: 'bucket',
};

function piecesOf({ type, shards }: KeyStatus): string {
  return PIECES[type] ? plural(shards, PIECES[type]) : layoutName(shards);
}

/** When shards have this many elements on average, none is empty by chance. */
const WELL_FILLED = 50;

/**
 * Whether a shard is empty although the others are well filled. The shard's Redis key may have been deleted. That earns
 * only a warning, because ordinary calls can empty a shard too, such as a scan that deletes as it goes.
 */
function hasOddlyEmptyShard({ size, shards, missingShards }: KeyStatus): boolean {
  if (missingShards) return false;
  return size !== undefined && size.emptiestShard === 0 && size.elements / shards >= WELL_FILLED;
}

function placementFacts({ together }: KeyStatus): Fact[] {
  if (together === undefined) return [];
  return [['placement', together ? 'together' : 'spread']];
}

function sizeFacts(status: KeyStatus): Fact[] {
  const { bytes, size, shards } = status;
  const rows: Fact[] = [];
  if (bytes !== undefined) rows.push(['size', formatBytes(bytes)]);
  if (size) {
    const balance =
      shards > 1 ? `, ${formatCount(size.emptiestShard)} to ${formatCount(size.fullestShard)} a shard` : '';
    rows.push(['size', plural(size.elements, 'element') + balance]);
  }
  if (hasOddlyEmptyShard(status)) {
    rows.push(['warning', 'a shard is empty beside full ones: was its Redis key deleted?']);
  }
  return rows;
}

/** The phase to show. A move in place is stored as 'copying' too, but it copies nothing, so it is shown as 'moving'. */
function phaseName({ phase, move }: KeyStatus): string {
  return phase === 'copying' && move?.inPlace ? 'moving' : phase;
}

function describeOldCopy({ inPlace, oldCopy }: NonNullable<KeyStatus['move']>): string {
  if (inPlace) return 'none is kept';
  return oldCopy === 'keep' ? 'kept until cleanup' : 'freed as the move goes';
}

function moveFacts({ key, phase, shards, move }: KeyStatus): Fact[] {
  if (!move) return [];
  const wayOn = phase === 'reverting' ? suggest('abort', key) : suggest('split', key, `--shards ${shards}`);
  return [
    ['old copy', describeOldCopy(move)],
    ['progress', move.progress ? describeProgress(move.progress) : 'none reported'],
    ['runner', move.runner ? `alive: ${move.runner}` : `none; go on with ${wayOn}`],
  ];
}

function callFacts({ refusals = [], notes = [] }: KeyStatus): Fact[] {
  const meaning = { together: 'needs shards that are together', plain: 'needs a plain key' };
  return [
    ...refusals.map((refused): Fact => ['refused', describeRefusedCall(refused)]),
    ...notes.map((note): Fact => ['note', `${describeNotes([note])}, which ${meaning[note.needs]}`]),
  ];
}

function describeKey(status: KeyStatus): string[] {
  const { key, type, shards, move, deadline, missingShards, copiesAwaitingCleanup: copies } = status;
  const phase = phaseName(status);
  const rows: Fact[] = [
    ['phase', move?.paused ? `${phase}, paused until ${suggest('resume', key)}` : phase],
    ['layout', move ? `${layoutName(move.fromShards)} to ${layoutName(shards)}` : piecesOf(status)],
    ...placementFacts(status),
    ...sizeFacts(status),
    ...moveFacts(status),
    ...callFacts(status),
  ];
  if (deadline !== null) rows.push(['expires', new Date(Math.min(deadline, LATEST_DATE_MS)).toISOString()]);
  if (status.cache) rows.push(['cache', 'Redis may evict any part of this key']);
  if (missingShards !== undefined) {
    rows.push(['missing', `${formatCount(missingShards)} of its ${plural(shards, 'shard')}`]);
  }
  if (status.restorable) {
    rows.push([
      'ended',
      `its shards are still here; after a raw DEL or SET, ${suggest('repair', key, '--restore')} brings it back`,
    ]);
  }
  if (copies > 0) {
    rows.push([
      'cleanup',
      `${plural(copies, 'old copy', 'old copies')} to free with ${suggest('cleanup', key)}`,
    ]);
  }
  return [`${show(key)} (${type})`, ...facts(rows)];
}

function notesOf({ missingShards, move, refusals }: KeyStatus): string {
  const notes: string[] = [];
  if (refusals) notes.push(`refused ${describeCall(refusals[0]!)}`);
  if (missingShards) notes.push(`${plural(missingShards, 'shard')} missing`);
  if (move?.paused) notes.push('paused');
  if (move && !move.runner) notes.push('no runner');
  if (move?.progress) notes.push(describeProgress(move.progress));
  return notes.join('; ');
}

function row(status: KeyStatus | UnreadableKey): string[] {
  if (status.phase === 'unreadable') {
    return [show(status.key), '-', status.phase, '-', '-', '-', status.problem];
  }
  const { key, type, shards, size, copiesAwaitingCleanup } = status;
  const elements = size ? formatCount(size.elements) : '-';
  return [
    show(key),
    type,
    phaseName(status),
    formatCount(shards),
    elements,
    String(copiesAwaitingCleanup),
    notesOf(status),
  ];
}

async function showOne(context: Context<Flags>, name: string): Promise<void> {
  const client = await context.connect();
  const status = await keyStatus(client, context.key(name));
  if (context.flags.prometheus) process.stdout.write(statusMetrics([status], null));
  else context.result(status, describeKey(status));
}

async function showAll(context: Context<Flags>): Promise<void> {
  const client = await context.connectAsApplication();
  const { fromIndex } = context.flags;
  const start = typeof fromIndex === 'string' ? fromIndex : undefined;
  const keys = await listKeys(client, { fromIndex: fromIndex !== undefined, start });
  const awaitingCollection = await countAwaitingCollection(client, start);

  if (context.flags.prometheus) {
    process.stdout.write(statusMetrics(keys, awaitingCollection));
    return;
  }

  const header = ['key', 'type', 'phase', 'shards', 'elements', 'old copies', ''];
  const none = fromIndex
    ? 'The index lists no sharded key. If the application has a keyPrefix, pass it with --key-prefix.'
    : 'No key has been sharded here.';
  const lines = keys.length > 0 ? table([header, ...keys.map(row)]) : [none];
  if (awaitingCollection) {
    lines.push(
      `The collector is due to look at ${plural(awaitingCollection, 'key')}. It runs in any client that is in use, and in \`keyshard maintain\`.`,
    );
  }
  context.result({ keys, awaitingCollection }, lines);
  if (keys.some((key) => key.phase === 'unreadable')) process.exitCode = 1;
}

export function addStatus(program: Command): void {
  const command = program
    .command('status [key]')
    .description("show a key's layout and move, or list every key that has been sharded")
    .option(
      '--from-index [start]',
      'list the keys in the index, or those that start so, without scanning the keyspace',
    )
    .addOption(new Option('--prometheus', 'print Prometheus text').conflicts('json'));
  defineAction<Flags>(command, {}, (context, name?: string) =>
    name === undefined ? showAll(context) : showOne(context, name),
  );
}
