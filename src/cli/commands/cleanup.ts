import type { Command } from 'commander';
import { invalidArgument } from '../../arguments';
import { keyStatus } from '../../inspect/status';
import { cleanupKey } from '../../move/cleanup';
import { purgeLeftovers } from '../../move/purge';
import { formatBytes, plural } from '../../quantities';
import { type Context, defineAction } from '../context';
import { show } from '../output';

interface Flags {
  purge?: boolean;
}

const KEYS_NAMED = 10;

async function freeCopies(context: Context<Flags>, name: string): Promise<void> {
  const client = await context.connect();
  const key = context.key(name);
  const copies = (count: number): string => `${plural(count, 'old copy', 'old copies')} of ${show(key)}`;
  const { copiesAwaitingCleanup } = await keyStatus(client, key);
  if (copiesAwaitingCleanup === 0) {
    context.result({ key, freed: 0, bytesFreed: 0 }, [`${show(key)} has no old copy. Nothing to do.`]);
    return;
  }

  await context.confirm([`Free ${copies(copiesAwaitingCleanup)}. Its live data is not touched.`]);
  const { freed, bytesFreed } = await cleanupKey(client, key);
  const size = bytesFreed === null ? '' : `, about ${formatBytes(bytesFreed)}`;
  context.result({ key, freed, bytesFreed }, [`Freed ${copies(freed)}${size}.`]);
}

async function purge(context: Context<Flags>, name: string | undefined): Promise<void> {
  const key = name === undefined ? undefined : context.key(name);
  const client = await (key === undefined ? context.connectAsApplication() : context.connect());
  await context.confirm([
    `Free the old copies of ${key === undefined ? 'every key that is plain again' : show(key)}, and remove all else that keyshard keeps for it. Live data is not touched.`,
    'If a migration selects a purged key, `keyshard maintain` may take it for a new one and split it again.',
  ]);
  const result = await purgeLeftovers(client, key, { signal: context.signal });
  const { removed, freed, left } = result;
  const lines = [
    `Freed ${plural(freed, 'old copy', 'old copies')}, and removed ${plural(removed, 'key')} of keyshard's.`,
  ];
  if (left.length > 0) {
    const names = left.slice(0, KEYS_NAMED).map(show).join(', ');
    lines.push(
      `Left ${plural(left.length, 'key')} that ${left.length === 1 ? 'is' : 'are'} not plain and at rest: ${names}${left.length > KEYS_NAMED ? ' and more' : ''}.`,
    );
  }
  context.result(result, lines);
}

export function addCleanup(program: Command): void {
  const command = program
    .command('cleanup [key]')
    .description('free the copies that finished moves kept')
    .option(
      '--purge',
      'also remove what keyshard keeps for a key that is plain again; with no key, for all such keys',
    );
  defineAction<Flags>(command, { changesData: true }, (context, name?: string) => {
    if (context.flags.purge) return purge(context, name);
    return name === undefined
      ? Promise.reject(invalidArgument('Name a key, or pass --purge.'))
      : freeCopies(context, name);
  });
}
