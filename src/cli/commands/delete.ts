import type { Command } from 'commander';
import { hasCode } from '../../errors';
import { keyStatus } from '../../inspect/status';
import { deleteKey } from '../../move/delete';
import { plural } from '../../quantities';
import type { RedisClient } from '../../redis/client';
import { defineAction, parseCount } from '../context';
import { show } from '../output';

interface Flags {
  purge?: boolean;
  batches?: boolean;
  rate?: number;
}

/** Undefined if there is no such key. */
async function planFor(
  client: RedisClient,
  key: string | Buffer,
  purge: boolean,
): Promise<string[] | undefined> {
  const purging = 'Its manifest and fences go too, instead of expiring later.';
  try {
    const { type, shards, size, move, copiesAwaitingCleanup: copies } = await keyStatus(client, key);
    const details = [
      size && plural(size.elements, 'element'),
      shards > 1 && (size ? plural(shards, 'shard') : `in ${plural(shards, 'key')}`),
      move && 'on the move',
      copies > 0 && plural(copies, 'old copy', 'old copies'),
    ].filter(Boolean);
    return [
      `Delete the ${type} ${show(key)}${details.length > 0 ? ` (${details.join(', ')})` : ''}. This cannot be undone.`,
      ...(purge && ((shards > 1 && size) || move) ? [purging] : []),
    ];
  } catch (error) {
    if (hasCode(error, 'KEY_NOT_FOUND')) return undefined;
    if (!purge || !hasCode(error, 'LAYOUT_DAMAGED')) throw error;
    return [`Delete the damaged key ${show(key)}, with all its shards. This cannot be undone.`, purging];
  }
}

export function addDelete(program: Command): void {
  const command = program
    .command('delete <key>')
    .description('remove a big key of any type or layout without blocking the server')
    .option('--batches', 'remove its elements in paced batches, instead of with UNLINK alone')
    .option('--rate <elements/s>', 'in batches, no faster than this', parseCount)
    .option('--purge', 'also remove the manifest and fences, for a key that no client will use again');

  defineAction<Flags>(command, { changesData: true }, async (context, name) => {
    const { purge = false, batches, rate } = context.flags;
    const [client, key] = [await context.connect(), context.key(name)];
    const plan = await planFor(client, key, purge);
    if (!plan) {
      return context.result({ key, deleted: false }, [`${show(key)} does not exist. Nothing to do.`]);
    }
    await context.confirm(plan);
    context.result(await deleteKey(client, key, { purge, batches, rate, signal: context.signal }), [
      `Deleted ${show(key)}.`,
    ]);
  });
}
