import { mayHaveExpiredAway } from '../collections/emptiness';
import { fitsOneScript, type Invocation, sendAsScript } from '../commands/atomic';
import type { Direct } from '../commands/command';
import { COMMANDS } from '../commands/table';
import { isDraining } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { LIBRARY } from '../protocol/together/library';
import { LENGTHS } from '../protocol/together/whole-commands';
import type { Reply } from '../redis/replies';
import type { Plan } from './scheduler/task';

// Chooses whether a call on one sharded key goes straight to a shard, or as a script of the library.
//
// A script is refused once the fence has changed, but a native command only once its shard has. So a native command
// could overtake a script that is refused, and must wait for the script's reply. In a mixed run of calls that would
// cost a round trip each time, so the first few calls after a script go as scripts too.

const CALLS_THAT_FOLLOW_A_SCRIPT = 8;

/** The last call on a layout that needed a script. */
interface LastScript {
  readonly tick: number;
  readonly invocation: Invocation;
  readonly reply: Promise<Reply>;
  /** How many calls have gone as scripts only to follow it. */
  followers: number;
}

const lastScripts = new WeakMap<Layout, LastScript>();

/** The layout's last script, if it was made in this tick and so has not been written to the socket yet. */
function unsentScript(layout: Layout): LastScript | undefined {
  const last = lastScripts.get(layout);
  return last?.tick === layout.key.connection.ticks ? last : undefined;
}

/**
 * A script may start while other scripts or native commands on its layout are under way. A native command may not
 * start behind a script, since the two lead different groups.
 */
export function planForScript({ stored, manifest }: Layout): Plan {
  return { follows: stored, leads: manifest };
}

/**
 * Whether native commands on shards cannot do the call atomically. That includes a write to a key with a TTL that a
 * removal, or the expiry of fields, may leave empty: only a script can end the key in the same step.
 */
function needsScript({ name }: Invocation, direct: Direct, layout: Layout): boolean {
  if (direct.isCompound || isDraining(layout.manifest)) return true;
  if (mayHaveExpiredAway(layout) && COMMANDS.get(name)!.effect !== 'read') return true;
  return (direct.mayEmpty && layout.ttl !== null) || !direct.worksAt(layout);
}

function wouldWaitForScript(layout: Layout): boolean {
  return (unsentScript(layout)?.followers ?? Infinity) < CALLS_THAT_FOLLOW_A_SCRIPT;
}

/** Whether the call is to be sent at once as a script. */
export function goesAsScript(invocation: Invocation, direct: Direct, layout: Layout): boolean {
  if (!needsScript(invocation, direct, layout) && !wouldWaitForScript(layout)) return false;
  return LIBRARY.get(invocation.name)!.isBounded && fitsOneScript(invocation, [layout]);
}

/**
 * Whether a call such as HLEN directly follows the same call, and can share its reply. That spares a visit to every
 * shard.
 */
function repeatsLength({ invocation, followers }: LastScript, { name }: Invocation): boolean {
  return followers === 0 && invocation.name === name && LIBRARY.get(name)!.module === LENGTHS;
}

/** Sends a call for which `goesAsScript` is true, before it returns. */
export function sendScriptOn(invocation: Invocation, direct: Direct, layout: Layout): Promise<Reply> {
  const last = unsentScript(layout);
  if (last && repeatsLength(last, invocation)) return last.reply;
  const reply = sendAsScript(invocation, layout);
  if (last && !needsScript(invocation, direct, layout)) last.followers++;
  else lastScripts.set(layout, { tick: layout.key.connection.ticks, invocation, reply, followers: 0 });
  return reply;
}

/**
 * Records that a transaction or a user's script has been sent on this layout. It may change the key, so no later call
 * may share the reply to an earlier one.
 */
export function noteTransactionOn(layout: Layout): void {
  lastScripts.delete(layout);
}
