import { KeyNames } from '../layout/names';
import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import { relaying, relayScript } from '../redis/script';
import type { Caller } from './command';

/**
 * Runs a command on a scratch key, which is deleted again before the script ends.
 * KEYS: 1 the scratch key.  ARGV: 1 and up, the command in full.  Reply: the command's error, or nil.
 */
const runOnScratch = relayScript(
  `local reply = redis.pcall(unpack(ARGV))
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('DEL', KEYS[1]) end
if type(reply) == 'table' and reply.err then return reply end`,
);

/**
 * Has the server itself judge a call's arguments, for a command whose options differ between servers. It changes nothing,
 * and rejects with the server's error. `keyPlaces` say where the keys are among `args`.
 */
export async function tryOut(
  { connection }: Caller,
  name: Keyword,
  args: readonly Bytes[],
  keyPlaces: readonly number[] = [0],
): Promise<void> {
  const { slot, scratch } = new KeyNames(args[0]!);
  const onScratch = args.map((arg, at) => (keyPlaces.includes(at) ? scratch : arg));
  await connection.run(relaying(runOnScratch, name), slot, [scratch], [name, ...onScratch]);
}
