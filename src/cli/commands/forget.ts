import type { Command } from 'commander';
import { forgetCalls } from '../../move/forget';
import { plural } from '../../quantities';
import { defineAction } from '../context';
import { show, suggest } from '../output';

export function addForget(program: Command): void {
  const command = program
    .command('forget <key>')
    .description('drop the notes of calls that a sharded key would refuse, once no code makes them');
  defineAction(command, { changesData: true }, async (context, name) => {
    const client = await context.connect();
    const key = context.key(name);
    await context.confirm([
      `Forget the calls that were noted on keys like ${show(key)}, and those that it has refused. A split may then break code that still makes them. ${suggest('status', key)} lists them.`,
    ]);
    const forgotten = await forgetCalls(client, key);
    context.result({ key, forgotten }, [`Forgot ${plural(forgotten, 'call')}.`]);
  });
}
