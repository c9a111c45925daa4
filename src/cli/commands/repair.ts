import { type Command, Option } from 'commander';
import { diagnoseKey, repairKey } from '../../move/repair';
import { plural } from '../../quantities';
import { defineAction } from '../context';
import { show, suggest } from '../output';

interface Flags {
  restore?: boolean;
  acceptDelete?: boolean;
}

function choiceOf({ acceptDelete, restore }: Flags): 'accept-delete' | 'restore' | undefined {
  if (acceptDelete) return 'accept-delete';
  return restore ? 'restore' : undefined;
}

export function addRepair(program: Command): void {
  const command = program
    .command('repair <key>')
    .description('undo a raw DEL of a sharded key, or mend one whose manifest was removed')
    .option('--restore', 'bring the key back, with its sharded data')
    .addOption(
      new Option(
        '--accept-delete',
        'keep what the key is now, without the key or the shards that were deleted',
      ).conflicts('restore'),
    );

  defineAction<Flags>(command, { changesData: true }, async (context, name) => {
    const client = await context.connect();
    const key = context.key(name);
    const choice = choiceOf(context.flags);
    const diagnosis = await diagnoseKey(client, key);
    if (diagnosis.missingShards) {
      const loss = `${show(key)} is missing ${plural(diagnosis.missingShards, 'shard')}.`;
      context.result(diagnosis, [`${loss} It is a cache, which Redis may evict. Nothing to do.`]);
      return;
    }
    if (diagnosis.damage === null) {
      context.result(diagnosis, [`${show(key)} is sound. Nothing to do.`]);
      return;
    }

    // If the repair needs a choice and none was given, there is nothing to confirm: `repairKey` will refuse, and list
    // the choices.
    if (choice || !diagnosis.needsChoice) {
      const action =
        choice === 'accept-delete'
          ? 'Keep the key as it is now. No data is freed before cleanup.'
          : 'Restore it, with the data in its shards.';
      await context.confirm([`${show(key)}: ${diagnosis.damage}.`, action]);
    }
    const result = await repairKey(client, key, { ...context.observers, choice });
    const lines = [`Repaired ${show(key)}. See ${suggest('status', key)}.`];
    if (result.setAside) {
      lines.push(`What had been written to the key since is now at ${show(result.setAside)}.`);
    }
    context.result(result, lines);
  });
}
