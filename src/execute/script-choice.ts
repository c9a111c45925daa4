import { fitsOneScript, type Invocation } from '../commands/atomic';
import type { Direct } from '../commands/command';
import { isDraining } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { LIBRARY } from '../protocol/together/library';
import type { Plan } from './scheduler/task';

// Whether a call on one sharded key goes straight to a shard, or as a script of the library.
//
// A script is refused once the fence has changed, and a native command only once its shard has. So a native command
// must not follow a script that is still under way. In a mixed run of calls, waiting would cost a round trip each time,
// so the first few calls after a script go as scripts too.

const CALLS_THAT_FOLLOW_A_SCRIPT = 8;

const lastScripts = new WeakMap<Layout, { tick: number; followers: number }>();

/** Scripts on one layout may follow each other, and its native commands. */
export function planForScript({ stored, manifest }: Layout): Plan {
  return { follows: stored, leads: manifest };
}

/** A removal may end a key that has a TTL, which only a script can do in the same step. */
function needsScript(direct: Direct, layout: Layout): boolean {
  if (direct.isCompound || isDraining(layout.manifest)) return true;
  return (direct.mayEmpty && layout.ttl !== null) || !direct.worksAt(layout);
}

function wouldWaitForScript(layout: Layout): boolean {
  const last = lastScripts.get(layout);
  return last?.tick === layout.key.connection.ticks && last.followers < CALLS_THAT_FOLLOW_A_SCRIPT;
}

/** Whether the call is to be sent at once as a script. */
export function goesAsScript(invocation: Invocation, direct: Direct, layout: Layout): boolean {
  if (!needsScript(direct, layout) && !wouldWaitForScript(layout)) return false;
  return LIBRARY.get(invocation.name)!.isBounded && fitsOneScript(invocation, [layout]);
}

export function noteScriptSent(direct: Direct, layout: Layout): void {
  const last = lastScripts.get(layout);
  if (last && !needsScript(direct, layout)) last.followers++;
  else lastScripts.set(layout, { tick: layout.key.connection.ticks, followers: 0 });
}
