import { EVALS, FUNCTION_CALLS, ON_A_WHOLE_VALUE, SORTS } from '../../commands/command-lists';
import { IN_MULTI } from '../../execute/note-taking';
import { plural } from '../../quantities';
import { toBytes } from '../../redis/bytes';
import { quoted } from '../../redis/quoting';
import { type DirectCaller, nameIn, UNDECLARED } from './direct-calls';

const CALLERS_NAMED = 10;
const CHANGE_OR_LEAVE =
  'Change the call, or leave the key plain: see "What stays refused" in docs/with-sharding.md.';

export function adviceOnRename(newName: string | Buffer): string {
  return `A sharded key can be renamed only to a name in \`keys\`, so add ${quoted(toBytes(newName))} there, or a pattern that matches it.`;
}

/** What to do about one caller. */
function remedyFor({ command, upgraded, needs, renamedTo }: DirectCaller): string[] {
  if (needs === 'wrapper') {
    return [
      'A chunked string or a split object works only through ChunkedString or SplitObject, and not through withSharding or the proxy. Leave a key as it is if they lack its commands, as they do for a bitmap.',
    ];
  }
  if (needs === 'together') {
    return [
      'A call that comes through keyshard needs the shards together: pass --together, or `together: true`.',
    ];
  }
  if (command.endsWith(UNDECLARED)) return ['A script has to name a sharded key among its KEYS.'];
  if (FUNCTION_CALLS.has(nameIn(command))) {
    return ['Even through keyshard, a sharded key takes no function. Send its body as a script.'];
  }
  if (!upgraded && ON_A_WHOLE_VALUE.has(nameIn(command))) {
    return [`Even through keyshard, no sharded key takes ${nameIn(command)}. ${CHANGE_OR_LEAVE}`];
  }

  const remedies = upgraded ? [] : ['A direct call has to go through withSharding, a wrapper or the proxy.'];
  if (renamedTo !== undefined) {
    remedies.push(adviceOnRename(renamedTo));
  } else if (command.endsWith(IN_MULTI) && SORTS.has(nameIn(command))) {
    remedies.push('A SORT can read a sharded key through BY or GET only outside a transaction.');
  } else if (upgraded) {
    remedies.push(`That ${command} comes through keyshard, but no sharded key takes it. ${CHANGE_OR_LEAVE}`);
  } else if (command.endsWith(IN_MULTI) || EVALS.has(command) || command === 'WATCH') {
    remedies.push(
      'Through keyshard, scripts, WATCH and any transaction work if shards are together: on one server, or with --together.',
    );
  }
  return remedies;
}

/** Says who the callers are, and what to do about them. The text ends with a full stop. */
export function describeCallers(callers: readonly DirectCaller[]): string {
  const named = callers
    .slice(0, CALLERS_NAMED)
    .map(
      ({ address, name, command, calls, key }) =>
        `${address} (${name ? `name ${name}` : 'no name'}) sent ${command} on ${quoted(toBytes(key))}, ${plural(calls, 'time')}`,
    );
  if (callers.length > named.length) named.push(`and ${callers.length - named.length} more`);
  return `${named.join('; ')}. ${[...new Set(callers.flatMap(remedyFor))].join(' ')}`;
}
