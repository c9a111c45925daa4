import type { Command } from 'commander';
import { keyStatus } from '../../inspect/status';
import { abortMove } from '../../move/abort';
import { defineAction } from '../context';
import { show, suggest } from '../output';
import { layoutName } from '../plan-text';

export function addAbort(program: Command): void {
  const command = program
    .command('abort <key>')
    .description('take a moving key back to its old layout, keeping every write')
    .option('--ignore-replicas', 'do not wait for replicas, at the risk of losing old data in a failover');
  defineAction<{ ignoreReplicas?: boolean }>(command, { changesData: true }, async (context, name) => {
    const client = await context.connect();
    const key = context.key(name);
    const { move, shards, copiesAwaitingCleanup } = await keyStatus(client, key);
    if (!move) {
      context.result({ key, aborted: false, shards, copiesAwaitingCleanup }, [
        `${show(key)} is not moving. Nothing to do.`,
      ]);
      return;
    }

    const carried = move.oldCopy === 'keep' ? 'Writes made since it began are' : 'All that has moved is';
    await context.confirm([`Abort the move of ${show(key)}. ${carried} carried back.`]);
    const result = await abortMove(client, key, {
      ...context.observers,
      ignoreReplicas: context.flags.ignoreReplicas,
    });
    const cleanup =
      result.copiesAwaitingCleanup > 0 ? ` ${suggest('cleanup', key)} frees the partial copy.` : '';
    context.result({ key, ...result }, [
      result.aborted
        ? `Aborted: ${show(key)} is back to ${layoutName(result.shards)}.${cleanup}`
        : `The move of ${show(key)} had already ended, on ${layoutName(result.shards)}.`,
    ]);
  });
}
