import { EVALS, SCRIPTS, SORTS } from '../../commands/command-lists';
import { plural } from '../../quantities';
import { toBytes } from '../../redis/bytes';
import { quoted } from '../../redis/quoting';
import { type DirectCaller, IN_MULTI, nameIn, UNDECLARED } from './direct-calls';

const CALLERS_NAMED = 10;

/** Whether a sharded key refuses it however it is sent. */
function isInherent({ command }: DirectCaller): boolean {
  return command.endsWith(UNDECLARED) || (SCRIPTS.has(command) && !EVALS.has(command));
}

function remedyFor(callers: readonly DirectCaller[]): string {
  const isSent = (test: (command: string) => boolean): boolean =>
    callers.some(({ command }) => test(command));
  const remedies: string[] = [];
  if (!callers.every(isInherent)) {
    remedies.push('A direct call has to go through withSharding, a wrapper or the proxy.');
  }
  const renamedTo = callers.find((caller) => caller.renamedTo !== undefined)?.renamedTo;
  if (renamedTo !== undefined) {
    remedies.push(
      `A sharded key can be renamed only to a name in \`keys\`, so add ${quoted(toBytes(renamedTo))} there, or a pattern that matches it.`,
    );
  }
  if (isSent((command) => command.endsWith(IN_MULTI) || EVALS.has(command) || command === 'WATCH')) {
    remedies.push(
      'Through keyshard, scripts, WATCH and any transaction work if shards are together: on one server, or with --together.',
    );
  }
  if (isSent((command) => command.endsWith(UNDECLARED))) {
    remedies.push('A script has to name a sharded key among its KEYS.');
  }
  if (isSent((command) => command.startsWith('FCALL'))) {
    remedies.push('Even through keyshard, a sharded key takes no function. Send its body as a script.');
  }
  if (isSent((command) => command.endsWith(IN_MULTI) && SORTS.has(nameIn(command)))) {
    remedies.push('A SORT can read a sharded key through BY or GET only outside a transaction.');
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
