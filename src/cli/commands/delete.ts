import type { Command } from 'commander';
import { hasCode } from '../../errors';
import { type KeyStatus, keyStatus } from '../../inspect/status';
import { deleteKey } from '../../move/delete';
import { plural } from '../../quantities';
import type { RedisClient } from '../../redis/client';
import { defineAction } from '../context';
import { parseCount } from '../flags';
import { show } from '../output';

interface Flags {
  purge?: boolean;
  batches?: boolean;
  rate?: number;
}

const PURGING = 'Its manifest and fences go too, instead of expiring later.';

function describeDeletion(status: KeyStatus, { purge }: Flags): string[] {
  const { key, type, shards, size, move, copiesAwaitingCleanup: copies } = status;
  const details: string[] = [];
  if (size) details.push(plural(size.elements, 'element'));
  // Only a collection has a size in elements. The pieces of other structures are not called shards.
  if (shards > 1) details.push(size ? plural(shards, 'shard') : `in ${plural(shards, 'key')}`);
  if (move) details.push('on the move');
  if (copies > 0) details.push(plural(copies, 'old copy', 'old copies'));

  const inBrackets = details.length > 0 ? ` (${details.join(', ')})` : '';
  const lines = [`Delete the ${type} ${show(key)}${inBrackets}. This cannot be undone.`];
  const hasShards = (shards > 1 && size !== undefined) || move !== undefined;
  if (purge && hasShards) lines.push(PURGING);
  return lines;
}

/** The lines that the operator is asked to confirm. Undefined if there is no such key. */
async function planFor(
  client: RedisClient,
  key: string | Buffer,
  flags: Flags,
): Promise<string[] | undefined> {
  try {
    return describeDeletion(await keyStatus(client, key), flags);
  } catch (error) {
    if (hasCode(error, 'KEY_NOT_FOUND')) return undefined;
    if (!flags.purge || !hasCode(error, 'LAYOUT_DAMAGED')) throw error;
    return [`Delete the damaged key ${show(key)}, with all its shards. This cannot be undone.`, PURGING];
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
    const client = await context.connect();
    const key = context.key(name);
    const plan = await planFor(client, key, context.flags);
    if (!plan) {
      context.result({ key, deleted: false }, [`${show(key)} does not exist. Nothing to do.`]);
      return;
    }
    await context.confirm(plan);
    const result = await deleteKey(client, key, { purge, batches, rate, signal: context.signal });
    context.result(result, [`Deleted ${show(key)}.`]);
  });
}
