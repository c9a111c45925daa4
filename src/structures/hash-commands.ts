import type { FieldCommand } from '../move/access/fields';

export const HGET: FieldCommand = { name: 'HGET', effect: 'read', replyFrom: ([value]) => value };
export const HMGET: FieldCommand = { name: 'HMGET', effect: 'read', replyFrom: (values) => values };
export const HEXISTS: FieldCommand = {
  name: 'HEXISTS',
  effect: 'read',
  replyFrom: ([value]) => Number(value !== null),
};
export const HSTRLEN: FieldCommand = {
  name: 'HSTRLEN',
  effect: 'read',
  replyFrom: ([value]) => value?.length ?? 0,
};
export const HSET: FieldCommand = { name: 'HSET', effect: 'grow' };
export const HSETNX: FieldCommand = { name: 'HSETNX', effect: 'grow' };
export const HINCRBY: FieldCommand = { name: 'HINCRBY', effect: 'grow' };
export const HINCRBYFLOAT: FieldCommand = { name: 'HINCRBYFLOAT', effect: 'grow' };
export const HDEL: FieldCommand = { name: 'HDEL', effect: 'shrink' };
