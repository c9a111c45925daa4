import type { Bytes } from './bytes';

/** A command's reply as in RESP2, with scores as text. An integer is a bigint only where a number would round it. */
export type Reply = Bytes | number | bigint | null | Reply[];

/** What a reply consists of. The same reply takes different forms in RESP2 and RESP3, and this decides them. */
export type Shape =
  | 'status'
  | 'integer'
  | 'integers'
  | 'boolean' // an integer that is 1 or 0 however many batches a call takes, as from HSETEX
  | 'text'
  | 'texts'
  | 'members' // texts that RESP3 gives as a set, as from SMEMBERS
  | 'map' // field, value, field, value, as from HGETALL
  | 'pairs' // the same, but a field may repeat, as from HRANDFIELD WITHVALUES
  | 'score'
  | 'scores'
  | 'scored' // member, score, member, score, as from ZRANGE WITHSCORES
  | 'oneScored' // one member and its score, or nothing, as from ZPOPMIN without a count
  | 'rankAndScore' // as from ZRANK WITHSCORE
  | 'poppedFrom' // a key and a list of [member, score], as from ZMPOP
  | 'onePopped' // a key, a member and its score, as from BZPOPMIN
  | 'positions' // for each member its longitude and latitude, or nothing, as from GEOPOS
  | 'hits' // members, or for each a list that may end in its position, as from GEOSEARCH
  | 'page'; // a cursor and a list of elements, as from HSCAN

/** Makes each of RESP's kinds of value. */
export interface ReplyBuilder<Built> {
  /** RESP2 has two nils: one in place of a text, and one in place of a list. */
  nil(isList: boolean): Built;
  status(text: Bytes): Built;
  text(text: Bytes): Built;
  integer(value: number | bigint): Built;
  list(items: Built[]): Built;
  /** This, `set` and `map` are used only in RESP3. */
  double(text: Bytes): Built;
  set(items: Built[]): Built;
  map(flat: Built[]): Built;
}

/** Parses a score as Redis writes it, including `inf` and `-inf`. */
export function numberOfScore(score: string): number {
  return Number(score.replace('inf', 'Infinity'));
}

/** Pairs up the flat list that a `ReplyBuilder` gets for a map. Each name becomes a string. */
export function entriesOf(flat: unknown[]): [string, unknown][] {
  return Array.from({ length: flat.length / 2 }, (_, at) => [String(flat[2 * at]), flat[2 * at + 1]]);
}

/** Builds a reply in the form that Redis gives it in version `protocol` of RESP. */
export function buildReply<Built>(
  reply: Reply,
  shape: Shape,
  protocol: number,
  make: ReplyBuilder<Built>,
): Built {
  if (reply === null) {
    const isList = shape === 'poppedFrom' || shape === 'onePopped' || shape === 'rankAndScore';
    return make.nil(isList);
  }
  if (shape === 'status') return make.status(reply as Bytes);
  if (shape === 'positions' || shape === 'hits') return buildPlaces(reply as Reply[], shape, protocol, make);
  const hasOneForm = protocol < 3 || shape === 'text';
  return hasOneForm ? buildResp2(reply, make) : buildResp3(reply, shape, make);
}

/** The two numbers of a position are doubles in RESP3, and a position that is missing is the nil of a list. */
function buildPlaces<Built>(
  items: Reply[],
  shape: Shape,
  protocol: number,
  make: ReplyBuilder<Built>,
): Built {
  const number = (text: Reply): Built =>
    protocol < 3 ? make.text(text as Bytes) : make.double(text as Bytes);
  const positionOrScalar = (item: Reply): Built => {
    if (item === null) return make.nil(true);
    return Array.isArray(item) ? make.list(item.map(number)) : buildResp2(item, make);
  };
  const hit = (item: Reply): Built =>
    Array.isArray(item) ? make.list(item.map(positionOrScalar)) : buildResp2(item, make);
  return make.list(items.map(shape === 'hits' ? hit : positionOrScalar));
}

/** RESP2 needs no shape: each JavaScript type has one form. */
function buildResp2<Built>(reply: Reply, make: ReplyBuilder<Built>): Built {
  if (reply === null) return make.nil(false);
  if (Array.isArray(reply)) return make.list(reply.map((item) => buildResp2(item, make)));
  return typeof reply === 'string' ? make.text(reply) : make.integer(reply);
}

/** RESP3 has sets, maps and doubles, and nests each pair in a list of its own. */
function buildResp3<Built>(reply: Reply, shape: Shape, make: ReplyBuilder<Built>): Built {
  const items = reply as Reply[];
  const asInResp2 = (item: Reply): Built => buildResp2(item, make);
  const score = (item: Reply): Built => (item === null ? make.nil(false) : make.double(item as Bytes));
  const pair = (first: Reply, second: Built): Built => make.list([asInResp2(first), second]);
  const listOfPairs = (buildSecond: (item: Reply) => Built): Built => {
    const pairs: Built[] = [];
    for (let at = 0; at + 1 < items.length; at += 2) {
      pairs.push(pair(items[at]!, buildSecond(items[at + 1]!)));
    }
    return make.list(pairs);
  };
  switch (shape) {
    case 'members':
      return make.set(items.map(asInResp2));
    case 'map':
      return make.map(items.map(asInResp2));
    case 'score':
      return score(reply);
    case 'scores':
      return make.list(items.map(score));
    case 'pairs':
      return listOfPairs(asInResp2);
    case 'scored':
      return listOfPairs(score);
    case 'oneScored':
    case 'rankAndScore':
      return items.length === 0 ? make.list([]) : pair(items[0]!, score(items[1]!));
    case 'onePopped':
      return make.list([asInResp2(items[0]!), asInResp2(items[1]!), score(items[2]!)]);
    case 'poppedFrom': {
      const [key, popped] = reply as [Bytes, [Bytes, Bytes][]];
      const elements = popped.map(([member, value]) => pair(member, score(value)));
      return pair(key, make.list(elements));
    }
    default:
      return asInResp2(reply);
  }
}
