import { BLOCKING_SORTED_SET_POPS, SCRIPTS, SORTS } from '../../commands/command-lists';
import { plural } from '../../quantities';
import { toBytes } from '../../redis/bytes';
import { quoted } from '../../redis/quoting';
import { type DirectCaller, IN_MULTI, nameIn } from './direct-calls';

const CALLERS_NAMED = 10;

/** Whether a sharded key refuses it even through keyshard. */
function isInherent({ command }: DirectCaller): boolean {
  return SCRIPTS.has(command) || BLOCKING_SORTED_SET_POPS.has(command) || command === 'WATCH';
}

function isSort({ command }: DirectCaller): boolean {
  return SORTS.has(nameIn(command));
}

function remedyFor(callers: readonly DirectCaller[]): string {
  const others = callers.filter((caller) => !isSort(caller));
  const remedies: string[] = [];
  if (!others.every(isInherent)) {
    remedies.push('A direct call has to go through withSharding, a wrapper or the proxy.');
  }
  const renamedTo = others.find((caller) => caller.renamedTo !== undefined)?.renamedTo;
  if (renamedTo !== undefined) {
    remedies.push(
      `A sharded key can be renamed only to a name in \`keys\`, so add ${quoted(toBytes(renamedTo))} there, or a pattern that matches it.`,
    );
  }
  if (others.some(({ command }) => command.endsWith(IN_MULTI))) {
    remedies.push(
      'Through keyshard, a transaction may hold any command of the type if shards are together: on one server, or with --together.',
    );
  }
  if (others.some(isInherent)) {
    remedies.push('Even through keyshard, a sharded key takes no Lua, WATCH or blocking pop.');
  }
  if (callers.some(isSort)) {
    remedies.push(
      'Even through keyshard, SORT cannot read the key afterwards, by name or through BY or GET. Sort in the application.',
    );
  }
  return remedies.join(' ');
}

/** Who they are, and what to do. It ends with a full stop. */
export function describeCallers(callers: readonly DirectCaller[]): string {
  const named = callers
    .slice(0, CALLERS_NAMED)
    .map(
      ({ address, name, command, calls, key }) =>
        `${address} (${name ? `name ${name}` : 'no name'}) sent ${command} on ${quoted(toBytes(key))}, ${plural(calls, 'time')}`,
    );
  if (callers.length > named.length) named.push(`and ${callers.length - named.length} more`);
  return `${named.join('; ')}. ${remedyFor(callers)}`;
}
