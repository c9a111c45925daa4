import { type Command, Option } from 'commander';
import { diagnoseKey, repairKey } from '../../move/repair';
import { plural } from '../../quantities';
import { defineAction } from '../context';
import { show, suggest } from '../output';

interface Flags {
  restore?: boolean;
  acceptDelete?: boolean;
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
    const [client, key] = [await context.connect(), context.key(name)];
    const choice = context.flags.acceptDelete
      ? 'accept-delete'
      : context.flags.restore
        ? 'restore'
        : undefined;
    const diagnosis = await diagnoseKey(client, key);
    if (diagnosis.missingShards) {
      const loss = `${show(key)} is missing ${plural(diagnosis.missingShards, 'shard')}.`;
      return context.result(diagnosis, [`${loss} It is a cache, which Redis may evict. Nothing to do.`]);
    }
    if (diagnosis.damage === null) {
      return context.result(diagnosis, [`${show(key)} is sound. Nothing to do.`]);
    }

    // Without a choice that it needs, the repair refuses and changes nothing.
    if (choice || !diagnosis.needsChoice) {
      const action =
        choice === 'accept-delete'
          ? 'Keep the key as it is now. No data is freed before cleanup.'
          : 'Restore it, with the data in its shards.';
      await context.confirm([`${show(key)}: ${diagnosis.damage}.`, action]);
    }
    const result = await repairKey(client, key, { ...context.observers, choice });
    context.result(result, [
      `Repaired ${show(key)}. See ${suggest('status', key)}.`,
      ...(result.setAside
        ? [`What had been written to the key since is now at ${show(result.setAside)}.`]
        : []),
    ]);
  });
}
