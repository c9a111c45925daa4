import type { Command } from 'commander';
import {
  countAwaitingCollection,
  type KeyStatus,
  keyStatus,
  listKeys,
  type UnreadableKey,
} from '../../inspect/status';
import { formatBytes, formatCount, plural } from '../../quantities';
import { defineAction } from '../context';
import { facts, show, suggest, table } from '../output';
import { layoutName } from '../plan-text';
import { describeProgress } from '../progress';

const PIECES: Partial<Record<string, string>> = {
  'chunked string': 'chunk',
  'split object': 'part',
  counter: 'bucket',
};

function piecesOf({ type, shards }: KeyStatus): string {
  return PIECES[type] ? plural(shards, PIECES[type]) : layoutName(shards);
}

/** With this many elements a shard, chance leaves none empty. */
const WELL_FILLED = 50;

/** Its gate is there, so the shard may have been emptied by ordinary calls, such as a scan that deletes as it goes. */
function hasOddlyEmptyShard({ size, shards, missingShards }: KeyStatus): boolean {
  if (missingShards) return false;
  return size !== undefined && size.emptiestShard === 0 && size.elements / shards >= WELL_FILLED;
}

function describeKey(status: KeyStatus): string[] {
  const { key, type, phase, shards, size, move, deadline, copiesAwaitingCleanup: copies } = status;
  const wayOn = phase === 'reverting' ? suggest('abort', key) : suggest('split', key, `--shards ${shards}`);
  const balance =
    size && shards > 1
      ? `, ${formatCount(size.emptiestShard)} to ${formatCount(size.fullestShard)} a shard`
      : '';
  return [
    `${show(key)} (${type})`,
    ...facts([
      ['phase', move?.paused ? `${phase}, paused until ${suggest('resume', key)}` : phase],
      ['layout', move ? `${layoutName(move.fromShards)} to ${layoutName(shards)}` : piecesOf(status)],
      status.bytes !== undefined && ['size', formatBytes(status.bytes)],
      size && ['size', plural(size.elements, 'element') + balance],
      hasOddlyEmptyShard(status) && [
        'warning',
        'a shard is empty beside full ones: was its Redis key deleted?',
      ],
      move && ['progress', move.progress ? describeProgress(move.progress) : 'none reported'],
      move && ['runner', move.runner ? `alive: ${move.runner}` : `none; go on with ${wayOn}`],
      deadline !== null && ['expires', new Date(Math.min(deadline, 8.64e15)).toISOString()],
      status.cache && ['cache', 'Redis may evict any part of this key'],
      status.missingShards !== undefined && [
        'missing',
        `${formatCount(status.missingShards)} of its ${plural(shards, 'shard')}`,
      ],
      copies > 0 && [
        'cleanup',
        `${plural(copies, 'old copy', 'old copies')} to free with ${suggest('cleanup', key)}`,
      ],
    ]),
  ];
}

function row(status: KeyStatus | UnreadableKey): string[] {
  if (status.phase === 'unreadable') {
    return [show(status.key), '-', status.phase, '-', '-', '-', status.problem];
  }
  const { key, type, phase, shards, size, move, copiesAwaitingCleanup } = status;
  const notes = [
    status.missingShards && `${plural(status.missingShards, 'shard')} missing`,
    move?.paused && 'paused',
    move && !move.runner && 'no runner',
    move?.progress && describeProgress(move.progress),
  ];
  const elements = size ? formatCount(size.elements) : '-';
  return [
    show(key),
    type,
    phase,
    formatCount(shards),
    elements,
    String(copiesAwaitingCleanup),
    notes.filter(Boolean).join('; '),
  ];
}

export function addStatus(program: Command): void {
  const command = program
    .command('status [key]')
    .description("show a key's layout and move, or list every key that has been sharded")
    .option(
      '--from-index [start]',
      'list the keys in the index, or those that start so, without scanning the keyspace',
    );
  defineAction<{ fromIndex?: true | string }>(command, {}, async (context, name?: string) => {
    const client = await (name === undefined ? context.connectAsApplication() : context.connect());
    if (name !== undefined) {
      const status = await keyStatus(client, context.key(name));
      return context.result(status, describeKey(status));
    }
    const { fromIndex } = context.flags;
    const start = typeof fromIndex === 'string' ? fromIndex : undefined;
    const keys = await listKeys(client, { fromIndex: fromIndex !== undefined, start });
    const awaitingCollection = await countAwaitingCollection(client, start);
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
  });
}
