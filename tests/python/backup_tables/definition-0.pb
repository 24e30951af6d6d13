

film	
ÿÿÿÿÿÿÿÿÿ

title
ÿÿÿÿÿÿÿÿÿ

tagsÿÿÿÿÿÿÿÿÿ

price
ÿÿÿÿÿÿÿÿÿ

castÿÿÿÿÿÿÿÿÿ
title
title
price
price
cast
cast
tags
tags²
title
filmstitlefilm²
price
filmspricefilm²
cast
filmscastfilm²
tags
filmstagsfilm