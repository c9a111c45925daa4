import type { Command } from 'commander';
import { keyStatus } from '../../inspect/status';
import { cleanupKey } from '../../move/cleanup';
import { formatBytes, plural } from '../../quantities';
import { defineAction } from '../context';
import { show } from '../output';

export function addCleanup(program: Command): void {
  const command = program.command('cleanup <key>').description('free the copies that finished moves kept');
  defineAction(command, { changesData: true }, async (context, name) => {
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
  });
}
