import { boundList } from 'keyshard';

export default boundList({ key: 'feed', max: 100, keep: 'head' });
