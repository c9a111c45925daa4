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

function positionOf(reply: unknown): Reply {
  return reply === null ? null : (reply as unknown[]).map(scoreOf);
}

/**
 * One result of a geo search: a member alone, or a list of the member and any of its distance, score and position. A
 * distance is told from a score by its decimal point.
 */
function hitOf(reply: unknown): Reply {
  if (!Array.isArray(reply)) return reply as Bytes;
  return (reply as unknown[]).map((item, at) => {
    if (Array.isArray(item)) return positionOf(item);
    return at === 0 || String(item).includes('.') ? (item as Bytes) : integerOf(item);
  });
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
    case 'boolean':
      return integerOf(reply);
    case 'integers':
      return items.map(integerOf);
    case 'score':
      return scoreOf(reply);
    case 'scores':
      return items.map(scoreOf);
    case 'rankAndScore':
      return [integerOf(items[0]), scoreOf(items[1])];
    case 'onePopped':
      return [items[0] as Bytes, items[1] as Bytes, scoreOf(items[2])];
    case 'poppedFrom':
      return [
        items[0] as Bytes,
        (items[1] as unknown[][]).map(([member, score]) => [member as Bytes, scoreOf(score)]),
      ];
    case 'positions':
      return items.map(positionOf);
    case 'hits':
      return items.map(hitOf);
    case 'pairs':
    case 'scored':
    case 'oneScored':
      return flatPairs(reply);
    default:
      return reply as Reply;
  }
}
