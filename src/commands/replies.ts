import { flatPairs, scoreText } from '../collections/sorted/scores';
import type { Bytes } from '../redis/bytes';
import type { Reply, Shape } from '../redis/replies';

function integerOf(reply: unknown): number | bigint | null {
  if (typeof reply !== 'string') return reply as number | null;
  return Number.isSafeInteger(Number(reply)) ? Number(reply) : BigInt(reply);
}

function scoreOf(reply: unknown): Bytes | null {
  return reply === null ? null : scoreText(reply as Bytes | number);
}

/**
 * Brings a reply from the client into the one form that `Reply` describes. What the client gives depends on its
 * options: RESP3 nests pairs, ioredis's reply mapping makes scores numbers, and `stringNumbers` makes integers text.
 */
export function normalized(shape: Shape, reply: unknown): Reply {
  if (reply === null) return null;
  const items = reply as unknown[];
  switch (shape) {
    case 'integer':
      return integerOf(reply);
    case 'integers':
      return items.map(integerOf);
    case 'score':
      return scoreOf(reply);
    case 'scores':
      return items.map(scoreOf);
    case 'rankAndScore':
      return [integerOf(items[0]), scoreOf(items[1])];
    case 'pairs':
    case 'scored':
    case 'oneScored':
      return flatPairs(reply);
    default:
      return reply as Reply;
  }
}
