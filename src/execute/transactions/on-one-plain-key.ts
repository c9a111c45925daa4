import { memoized } from '../../memoized';
import { RELOAD } from '../../protocol/lua';
import { COMMAND_LIST, DENIED, EXACT_INTEGERS, FENCE_START } from '../../protocol/together/core';
import { defineModule, scriptOf } from '../../protocol/together/module';
import { commandList, outcomeIn } from '../../protocol/together/request';
import { BATCH_ELEMENTS } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Shape } from '../../redis/replies';
import type { MemoryUse } from '../../redis/script';
import type { Outgoing } from '../../redis/transport';
import type { Session } from '../session';
import type { Examined } from './classify';
import { encodedResults, memoryUseOf } from './in-scripts';

// The commonest transaction writes a few fields of one key and sets its TTL. While that key is plain, one script
// costs less than a guard. Any other commands are left to Redis, since their replies can be too big for Lua.

/**
 * Runs commands on a key, unless it is a fence.
 * KEYS: 1 the key.  ARGV: 1 and up, the commands, as `commandList` writes them.
 * Reply: as the library's: 1 for each command, a list that holds its reply, or else the text of its error; 2 an empty
 * list. Or else a refusal or DENIED, and nothing has been applied.
 */
const RUN_UNLESS_FENCED = defineModule(
  [FENCE_START, COMMAND_LIST, EXACT_INTEGERS],
  `if fenceStart(KEYS[1]) ~= '' then return redis.error_reply('${RELOAD} the layout has changed') end
  local list, results = commandsFrom(1), {}
  if isDenied(list) then return redis.error_reply('${DENIED}') end
  for at, words in ipairs(list) do
    local reply = redis.pcall(unpack(words))
    results[at] = type(reply) == 'table' and reply.err or { words[1] == 'HINCRBY' and exactly(reply, KEYS[1], words[3]) or reply }
  end
  return { results, {} }`,
);

const scriptWith = memoized((use: MemoryUse) => scriptOf(use, [RUN_UNLESS_FENCED]));

export interface PlainScript<Raw> {
  readonly command: Outgoing<Raw>;
  resultsFrom(reply: Raw): (Raw | Error)[];
}

/** The script for a transaction on `key`, which is taken to be plain. Undefined if it cannot be one. */
export function scriptOnPlainKey<Raw>(
  { relay, caller }: Session<Raw>,
  body: readonly Examined<Raw>[],
  key: Bytes,
): PlainScript<Raw> | undefined {
  // On a cluster the rehearsal has to see the commands, since spread shards would refuse most such transactions.
  if (caller.connection.obeysSlots) return undefined;
  const commands: Arg[][] = [];
  const forms: { shape: Shape }[] = [];
  for (const { request, args, call } of body) {
    if (!call || call instanceof Error || !call.staging || args.length > BATCH_ELEMENTS) return undefined;
    forms.push({ shape: call.shape });
    commands.push([request.name, ...args]);
  }
  const use = memoryUseOf(body.map(({ request }) => request));
  const piece = caller.connection.pieceFor(scriptWith(use), [key], commandList(commands));
  return {
    command: relay.prepare(piece.name, piece.args as Arg[]),
    resultsFrom: (reply) => encodedResults(relay.replies, outcomeIn(relay.replies.decode(reply)), forms),
  };
}
